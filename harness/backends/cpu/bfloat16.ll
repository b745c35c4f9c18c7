; The BF16 dot products, on words, and rounding. TVM cannot give LLVM an operand of the type bfloat.

declare <4 x float> @llvm.x86.avx512bf16.dpbf16ps.128(<4 x float>, <8 x bfloat>, <8 x bfloat>)

define <4 x float> @harness_dpbf16ps_128(<4 x i32> %left, <4 x i32> %right, <4 x float> %sums) {
  %a = bitcast <4 x i32> %left to <8 x bfloat>
  %b = bitcast <4 x i32> %right to <8 x bfloat>
  %total = call <4 x float> @llvm.x86.avx512bf16.dpbf16ps.128(<4 x float> %sums, <8 x bfloat> %b, <8 x bfloat> %a)
  ret <4 x float> %total
}

declare <8 x float> @llvm.x86.avx512bf16.dpbf16ps.256(<8 x float>, <16 x bfloat>, <16 x bfloat>)

define <8 x float> @harness_dpbf16ps_256(<8 x i32> %left, <8 x i32> %right, <8 x float> %sums) {
  %a = bitcast <8 x i32> %left to <16 x bfloat>
  %b = bitcast <8 x i32> %right to <16 x bfloat>
  %total = call <8 x float> @llvm.x86.avx512bf16.dpbf16ps.256(<8 x float> %sums, <16 x bfloat> %b, <16 x bfloat> %a)
  ret <8 x float> %total
}

declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)

define <16 x float> @harness_dpbf16ps_512(<16 x i32> %left, <16 x i32> %right, <16 x float> %sums) {
  %a = bitcast <16 x i32> %left to <32 x bfloat>
  %b = bitcast <16 x i32> %right to <32 x bfloat>
  %total = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sums, <32 x bfloat> %b, <32 x bfloat> %a)
  ret <16 x float> %total
}

declare <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float>, <8 x bfloat>, <8 x bfloat>)

define <4 x float> @harness_bfdot_128(<4 x i32> %left, <4 x i32> %right, <4 x float> %sums) {
  %a = bitcast <4 x i32> %left to <8 x bfloat>
  %b = bitcast <4 x i32> %right to <8 x bfloat>
  %total = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float> %sums, <8 x bfloat> %b, <8 x bfloat> %a)
  ret <4 x float> %total
}

declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)

define <16 x i16> @harness_to_bfloat16(<16 x float> %wide) {
  %narrow = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %wide)
  %bits = bitcast <16 x bfloat> %narrow to <16 x i16>
  ret <16 x i16> %bits
}
