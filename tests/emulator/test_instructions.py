"""What single instructions give at the edges of their range. A GPU, if there is one, must agree."""

import numpy as np
import pytest
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import inf, nan
from numpy import int16 as s16
from numpy import int32 as s32
from numpy import int64 as s64
from numpy import uint16 as u16
from numpy import uint32 as u32
from numpy import uint64 as u64

from harness.backends.cuda.nvrtc import compile_source
from harness.errors import EmulationError
from harness.support.machine import find_gpu
from tests.emulator.launching import Launch, run

ABOVE_ONE, TINY = f32(1 + 2**-23), f32(2**-130)
PREDICATE = "{{ .reg .pred p, q; {}; selp.u32 %0, 1, 0, p; }}".format

# The instruction, its result and its operands. %0 is the result, and operands follow by default.
CASES = [
    ("min.f32", f32(2), f32(nan), f32(2)),
    ("max.f32", f32(-2), f32(-2), f32(nan)),
    ("max.NaN.f32", f32(nan), f32(-2), f32(nan)),
    ("min.f32", f32(-0.0), f32(0), f32(-0.0)),
    ("max.f64", f64(0), f64(-0.0), f64(0)),
    ("max.f16", f16(-3), f16(nan), f16(-3)),
    ("min.NaN.f16", f16(nan), f16(1), f16(nan)),
    ("add.f32", u32(0x7FFFFFFF), f32(inf), f32(-inf)),
    ("add.rp.f32", ABOVE_ONE, f32(1), f32(2**-40)),
    ("add.rz.f32", f32(1 - 2**-24), f32(1), f32(-(2**-40))),
    ("add.sat.f32", f32(0), f32(nan), f32(1)),
    ("mul.f32", TINY, TINY, f32(1)),
    ("mul.ftz.f32", f32(-0.0), TINY, f32(-1024)),
    ("fma.rn.f32", f32(2**-46), ABOVE_ONE, ABOVE_ONE, f32(-1 - 2**-22)),
    ("fma.rm.f32", f32(-1 - 2**-23), f32(-(2**-30)), f32(2**-30), f32(-1)),
    ("fma.rn.f16", f16(1538), f16(3), f16(512.5), f16(2**-24)),
    ("fma.rn.f16", f16(1537), f16(3), f16(512.5), f16(-(2**-24))),  # Two roundings give 1538.
    ("fma.rn.relu.f16", f16(0), f16(-3), f16(2), f16(1)),
    ("add.f16x2", u32(0x4200_7C00), u32(0x3C00_7BFF), u32(0x4000_7BFF)),
    ("fma.rn.bf16", u16(0x40E0), u16(0x4000), u16(0x4040), u16(0x3F80)),
    ("div.rn.f32", f32(-inf), f32(-1), f32(0)),
    ("div.approx.f32", f32(0), f32(2**120), f32(2**127)),
    ("sqrt.rp.f64", f64(1 + 2**-52), f64(1 + 2**-52)),
    ("ex2.approx.ftz.f32", f32(0), f32(-130)),
    ("copysign.f32", f32(-3), f32(-1), f32(3)),
    ("cvt.rzi.s32.f32", s32(2**31 - 1), f32(3e9)),
    ("cvt.rzi.s32.f32", s32(0), f32(nan)),
    ("cvt.rzi.s64.f32", s64(-(2**63)), f32(nan)),
    ("cvt.rzi.s32.f64", s32(-(2**31)), f64(nan)),
    ("cvt.rzi.u32.f32", u32(0), f32(-5)),
    ("cvt.rzi.u64.f64", u64(2**64 - 1), f64(inf)),
    ("cvt.rzi.s8.f16", s16(-128), f16(-300)),
    ("cvt.rni.s32.f32", s32(2), f32(2.5)),
    ("cvt.rmi.f32.f32", f32(-3), f32(-2.5)),
    ("cvt.rpi.f16.f16", f16(-0.0), f16(-0.5)),
    ("cvt.rn.f16.f32", f16(inf), f32(65520)),
    ("cvt.rz.f16.f32", f16(65504), f32(1e9)),
    ("cvt.rm.f16.f32", f16(-(2**-24)), f32(-1e-30)),
    ("cvt.rn.f16.f64", f16(2050), f64(2049 + 2**-30)),
    ("cvt.rn.f16x2.f32", u32(0x3C00_4000), f32(1), f32(2)),
    ("cvt.rn.bf16.f32", u16(0x3F82), u32(0x3F81_8000)),
    ("cvt.rz.f32.u64", f32(2**64 - 2**40), u64(2**64 - 1)),
    ("cvt.rp.f32.s32", f32(2**24 + 2), s32(2**24 + 1)),
    ("cvt.rz.f32.f64", f32(1), f64(1 + 2**-23 - 2**-40)),
    ("cvt.sat.f32.f32", f32(1), f32(7)),
    ("cvt.sat.s8.s32", s32(-128), s32(-1000)),
    ("cvt.sat.u32.s64", u32(0), s64(-1)),
    ("cvt.s32.s8", s32(-1), s32(0x1FF)),
    ("cvt.u64.s32", u64(2**64 - 2), s32(-2)),
    ("cvt.s64.u32", s64(2**32 - 2), s32(-2)),
    ("shl.b32", u32(0), u32(1), u32(32)),
    ("shl.b64", u64(0), u64(1), u32(65)),
    ("shr.u32", u32(0), u32(2**31), u32(40)),
    ("shr.s32", s32(-1), s32(-5), u32(40)),
    ("shr.s16", s16(-2), s16(-4), u32(1)),
    ("shf.l.wrap.b32", u32(0x23), u32(0x3000_0000), u32(2), u32(36)),
    ("shf.r.clamp.b32", u32(2), u32(1), u32(2), u32(36)),
    ("div.s32", s32(-2), s32(-7), s32(3)),
    ("rem.s64", s64(-1), s64(-7), s64(3)),
    ("div.s32", s32(-(2**31)), s32(-(2**31)), s32(-1)),
    ("rem.s64", s64(0), s64(-(2**63)), s64(-1)),
    ("div.u32", u32(2**32 - 1), u32(7), u32(0)),
    ("mul.hi.s32", s32(-1), s32(-2), s32(3)),
    ("mul.hi.u64", u64(2**64 - 2), u64(2**64 - 1), u64(2**64 - 1)),
    ("mul.wide.s16", s32(-60000), s16(-300), s16(200)),
    ("mad.wide.u32", u64(2**33 + 1), u32(2**31), u32(4), u64(1)),
    ("abs.s32", s32(-(2**31)), s32(-(2**31))),
    ("min.u32", u32(1), s32(-1), u32(1)),
    ("max.s16x2", u32(0x0001_0005), u32(0xFFFF_0005), u32(0x0001_8000)),
    ("min.relu.s32", s32(0), s32(-4), s32(3)),
    ("add.cc.u32 %0, %1, %2; addc.u32 %0, 5, 0", u32(6), u32(2**32 - 1), u32(1)),
    ("sub.cc.u64 %0, %1, %2; subc.u64 %0, 5, 0", u64(4), u64(0), u64(1)),
    ("bfe.s32", s32(-2), u32(0xE0), u32(4), u32(4)),
    ("bfe.u32", u32(0xF), u32(0xF000_0000), u32(28), u32(8)),
    ("bfi.b32", u32(0xFA5F), u32(0x1A5), u32(0xFFFF), u32(4), u32(8)),
    ("bfind.s32", u32(2), s32(-8)),
    ("bfind.shiftamt.u32", u32(2**32 - 1), u32(0)),
    ("clz.b64", u32(64), u64(0)),
    ("popc.b32", u32(32), s32(-1)),
    ("brev.b32", u32(0xC000_0000), u32(3)),
    ("prmt.b32", u32(0xFF80_0401), u32(0x0403_0201), u32(0x8007_0605), u32(0xF730)),
    ("lop3.b32 %0, %1, %2, %3, 0xEA", u32(0xEA), u32(0xF0), u32(0xCC), u32(0xAA)),
    ("dp4a.s32.u32", s32(-244), u32(0x01FF), u32(0x01FF), s32(10)),
    ("dp2a.hi.u32.s32", s32(-1), u32(0x0002_0003), u32(0x01FF_0000), s32(0)),
    ("set.ltu.f16.f16", f16(1), f16(nan), f16(0)),
    ("set.gt.u32.f16x2", u32(0xFFFF_0000), u32(0x4000_0000), u32(0x3C00_3C00)),
    (PREDICATE("setp.ne.f32 p, %1, %2"), u32(0), f32(nan), f32(1)),
    (PREDICATE("setp.neu.f32 p, %1, %2"), u32(1), f32(nan), f32(1)),
    (PREDICATE("setp.lo.u32 p, %1, %2"), u32(0), s32(-1), u32(1)),
    (PREDICATE("setp.lt.s16 q|p, %1, %2"), u32(0), s16(-1), s16(1)),
    (PREDICATE("setp.eq.s32 q, %1, 0; setp.gt.and.s32 p, %1, 2, !q"), u32(1), s32(3)),
    (PREDICATE("testp.subnormal.f32 p, %1"), u32(1), TINY),
    (PREDICATE("testp.finite.f64 p, %1"), u32(0), f64(-inf)),
]
_REGISTERS = {2: ("short", "h"), 4: ("int", "r"), 8: ("long long", "l")}


def statement(row, text, *values):
    if " " not in text:
        text += " " + ", ".join(f"%{index}" for index in range(len(values)))
    types, letters = zip(*(_REGISTERS[value.itemsize] for value in values), strict=True)
    result, *operands = (
        f'"{"" if index else "="}{letter}"(*({kind}*)&table[{row}][{index}])'
        for index, (kind, letter) in enumerate(zip(types, letters, strict=True))
    )
    return f'asm volatile("{text};" : {result} : {", ".join(operands)});'.replace("};", "}")


def ptx_of(cases):
    body = "\n".join(statement(row, *case) for row, case in enumerate(cases))
    source = f'extern "C" __global__ void cases(long long (*table)[5]) {{ {body} }}'
    return compile_source(source, 90).ptx.decode()


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_edge_cases(on_gpu):
    if on_gpu and find_gpu().capability < 90:
        pytest.skip("some of the instructions need sm_90")
    table = np.zeros((len(CASES), 5), u64)
    for row, (_, _, *operands) in zip(table, CASES, strict=True):
        row[1 : 1 + len(operands)] = [value.view(f"u{value.itemsize}") for value in operands]
    (table,), _ = run(ptx_of(CASES), [Launch("cases", threads=1)], [table], on_gpu)
    # Equal texts mean equal bits, but for the payload of a NaN.
    results = [row.view(case[1].dtype)[0] for row, case in zip(table, CASES, strict=True)]
    pairs = zip(CASES, results, strict=True)
    assert not [(case, result) for case, result in pairs if repr(result) != repr(case[1])]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ("frob.f32", r"unknown \w+, in kernel cases \(line \d+ of the PTX: frob.f32\)"),
        ("add.frob.f32", r"the unknown modifier \.frob, in kernel cases"),
        ("add.f32 %r1,", "too many operands"),
        ("add.f32 ] ", "the unexpected ']'"),
    ],
)
def test_unknown_ptx_is_an_error(replacement, message):
    ptx = ptx_of([("add.f32", f32(0), f32(0), f32(0))]).replace("add.f32", replacement)
    with pytest.raises(EmulationError, match=message):
        run(ptx, [Launch("cases", threads=1)], [np.zeros(5, u64)])
