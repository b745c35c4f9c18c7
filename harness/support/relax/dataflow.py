"""Reading and rewriting Relax functions as plain lists of bindings."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.ir import GenericConst, IRModule

from harness.support.options import Shape
from harness.support.relax.origins import numbers_in, tag
from harness.support.relax.private import collecting_bindings

Expr = Any
Binding = Any
_SMALLEST_SHARED_BYTES = 1 << 16


def op_name(expr: Expr) -> str | None:
    """`relax.add` for a call of that operator; None for any other expression."""
    return (
        str(expr.op.name)
        if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
        else None
    )


def is_kernel_call(expr: Expr) -> bool:
    return str(op_name(expr)).startswith("relax.call_tir")


def is_constant(expr: Expr) -> bool:
    return isinstance(expr, GenericConst) and is_tensor(expr)


def is_tensor(expr: Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType)


def array_of(constant: Expr) -> np.ndarray:
    """A view of a constant's data."""
    return np.from_dlpack(constant.value)


def constant(array: np.ndarray | np.generic) -> Expr:
    """It shares a dense array's memory, so that mapped weights are never copied."""
    dense = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])
    if dense.nbytes < _SMALLEST_SHARED_BYTES:
        return relax.const(tvm.runtime.tensor(dense))
    return relax.const(tvm_ffi.from_dlpack(dense.__dlpack__(max_version=(1, 0))))


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def has_static_shape(tensor_type: Any) -> bool:
    shape = tensor_type.shape
    return isinstance(shape, relax.ShapeExpr) and all(
        isinstance(size, tvm.tirx.IntImm) for size in shape.values
    )


def shape_of(expr: Expr) -> Shape:
    return ints(expr.ty.shape)


def ints(values: Any) -> Shape:
    if isinstance(values, relax.Tuple | relax.ShapeExpr):
        values = values.fields if isinstance(values, relax.Tuple) else values.values
    # Slicing an array of TVM's takes a third of the time that iterating over it does.
    return tuple(map(int, values[:]))


def tensor_types(expr: Expr) -> list[Any]:
    """The type of a tensor, or the types in a tuple."""
    return list(expr.ty.fields) if isinstance(expr.ty, relax.TupleType) else [expr.ty]


def leaves(expr: Expr) -> list[Expr]:
    """The variables and tensor constants that the right-hand side of a binding reads."""
    if isinstance(expr, relax.Call):
        callee = [expr.op] if isinstance(expr.op, relax.Var) else []
        return [leaf for argument in (*callee, *expr.args) for leaf in leaves(argument)]
    if isinstance(expr, relax.Tuple):
        return [leaf for field in expr.fields for leaf in leaves(field)]
    if isinstance(expr, relax.TupleGetItem):
        return leaves(expr.tuple_value)
    if isinstance(expr, relax.If | relax.Function):
        return list(relax.analysis.free_vars(expr))
    return [expr] if isinstance(expr, relax.Var) or is_constant(expr) else []


def with_arguments(call: Expr, arguments: Sequence[Expr]) -> Expr:
    return relax.Call(call.op, list(arguments), call.attrs, call.ty_args)


def substituted(expr: Expr, new: dict[Expr, Expr]) -> Expr:
    """The right-hand side of a binding, reading other variables."""
    if isinstance(expr, relax.Call):
        arguments = [substituted(argument, new) for argument in expr.args]
        return relax.Call(new.get(expr.op, expr.op), arguments, expr.attrs, expr.ty_args)
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([substituted(field, new) for field in expr.fields])
    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(substituted(expr.tuple_value, new), expr.index)
    return new.get(expr, expr)


class Emitter:
    """Collects bindings in order. Its layout helpers compute on constants at once, in numpy."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.builder = builder
        self.bindings: list[Binding] = []
        self.tag = ""

    def each(self, bindings: Sequence[Binding]) -> Iterator[Binding]:
        """What is emitted for a binding is named after the same nodes of the model."""
        for binding in bindings:
            self.tag = tag(numbers_in(binding.var.name))
            yield binding

    def emit(self, expr: Expr) -> Expr:
        """Bind `expr` and whatever is nested in it. Returns a variable or a constant."""
        if isinstance(expr, relax.Var | GenericConst):
            return expr
        with collecting_bindings(self.builder, self.bindings):
            return self.builder.emit(expr, self.tag)

    def bind(self, var: Expr, expr: Expr) -> None:
        """Give an existing variable a new definition, so that its readers need no change."""
        self.bindings.append(relax.VarBinding(var, self.emit(expr)))

    def reshape(self, x: Expr, shape: Sequence[int]) -> Expr:
        x = self.emit(x)
        if shape_of(x) == tuple(shape):
            return x
        if is_constant(x):
            return constant(array_of(x).reshape(shape))
        return self.emit(relax.op.reshape(x, list(shape)))

    def permute(self, x: Expr, axes: Sequence[int]) -> Expr:
        x = self.emit(x)
        if list(axes) == sorted(axes):
            return x
        if is_constant(x):
            return constant(array_of(x).transpose(axes))
        return self.emit(relax.op.permute_dims(x, list(axes)))

    def astype(self, x: Expr, dtype: str) -> Expr:
        x = self.emit(x)
        if dtype_of(x) == dtype:
            return x
        if is_constant(x):
            return constant(array_of(x).astype(dtype))
        return self.emit(relax.op.astype(x, dtype))

    def pad(self, x: Expr, widths: Sequence[Sequence[int]]) -> Expr:
        """Add zeros before and after each axis."""
        x = self.emit(x)
        if not np.any(widths):
            return x
        if is_constant(x):
            return constant(np.pad(array_of(x), widths))
        return self.emit(relax.op.nn.pad(x, [int(width) for pair in widths for width in pair]))

    def slice(self, x: Expr, axis: int, start: int, stop: int) -> Expr:
        x = self.emit(x)
        if (start, stop) == (0, shape_of(x)[axis]):
            return x
        if is_constant(x):
            return constant(array_of(x).take(range(start, stop), axis))
        return self.emit(relax.op.strided_slice(x, [axis], [start], [stop], assume_inbound=True))

    def flip(self, x: Expr, axis: int) -> Expr:
        x = self.emit(x)
        if shape_of(x)[axis] == 1:
            return x
        if is_constant(x):
            return constant(np.flip(array_of(x), axis))
        return self.emit(relax.op.flip(x, axis))


BlockRewrite = Callable[[list[Binding], set[Expr], Emitter], None]


def rewrite_blocks(module: IRModule, rewrite: BlockRewrite) -> IRModule:
    """Call `rewrite(bindings, variables read later, emitter)` for each dataflow block."""
    builder = relax.BlockBuilder(module)
    for name, function in relax_functions(module):
        body = _rewrite_sequence(function.body, rewrite, builder)
        builder.update_func(name, with_body(function, body))
    return builder.get()


def relax_functions(module: IRModule) -> list[tuple[Any, Any]]:
    """The functions that TVM itself is to compile, in a stable order."""
    return [
        (name, function)
        for name, function in module.functions_items()
        if isinstance(function, relax.Function) and "Codegen" not in function.attrs
    ]


def with_body(function: Any, body: Expr) -> Any:
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def sequence(blocks: Sequence[Any], result: Expr) -> Expr:
    """A SeqExpr with its type set, which a BlockBuilder would otherwise have to derive."""
    return relax.BlockBuilder().normalize(relax.SeqExpr(list(blocks), result))


def map_branches(binding: Binding, change: Callable[[Expr], Expr]) -> Binding:
    """Apply `change` to both branches of an If; leave any other binding as it is."""
    value = binding.value
    if not isinstance(value, relax.If):
        return binding
    changed = relax.If(value.cond, change(value.true_branch), change(value.false_branch))
    return relax.VarBinding(binding.var, relax.BlockBuilder().normalize(changed))


def _rewrite_sequence(body: Expr, rewrite: BlockRewrite, builder: relax.BlockBuilder) -> Expr:
    blocks = []
    for block, read_later in _blocks_with_later_reads(body):
        if isinstance(block, relax.DataflowBlock):
            emitter = Emitter(builder)
            rewrite(list(block.bindings), read_later, emitter)
            blocks.append(relax.DataflowBlock(emitter.bindings))
        else:
            nested = [
                map_branches(binding, lambda branch: _rewrite_sequence(branch, rewrite, builder))
                for binding in block.bindings
            ]
            blocks.append(relax.BindingBlock(nested))
    return sequence(blocks, body.body)


def _blocks_with_later_reads(body: Expr) -> list[tuple[Any, set[Expr]]]:
    read, found = set(leaves(body.body)), []
    for block in reversed(body.blocks):
        found.append((block, read))
        read = read | {leaf for binding in block.bindings for leaf in leaves(binding.value)}
    return found[::-1]


def all_bindings(body: Expr) -> Iterator[Binding]:
    """The bindings of a function's body, those inside branches too."""
    for block in body.blocks:
        for binding in block.bindings:
            yield binding
            if isinstance(binding.value, relax.If):
                yield from all_bindings(binding.value.true_branch)
                yield from all_bindings(binding.value.false_branch)


def eliminate_dead_code(module: IRModule) -> IRModule:
    """Remove the aliases and unused bindings that a rewrite leaves."""
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))


def require_well_formed(module: IRModule, after: str) -> None:
    try:
        relax.analysis.well_formed(module)
    except Exception as error:
        raise RuntimeError(f"The module is not well-formed after {after}: {error}") from error
