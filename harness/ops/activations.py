"""Activations, as formulas. One here compiles and fuses on every target, and runs in numpy."""

import math
from typing import Any

from harness.ops.dtypes import FLOATS
from harness.ops.elementwise import elementwise
from harness.ops.registry import Trait as T
from harness.ops.registry import define

_USUAL = T.EPILOGUE | T.FP16_SAFE


def activation(
    onnx: str | None, formula: Any, traits: T = _USUAL, relax: str | None = None
) -> None:
    elementwise(onnx, relax, traits, formula=formula)


def _prelu(x: Any, slope: Any) -> Any:
    return (x < 0).where(x * slope, x)


def _elu(x: Any, exponent: Any, alpha: float) -> Any:
    """Through tanh, since near zero exp(x) - 1 has few digits left in FP16."""
    half = (exponent * 0.5).tanh()
    return (x < 0).where(half * (-2 * alpha) / (half - 1), x)


def _hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return (x * alpha + beta).maximum(0).minimum(1)


def _gelu_tanh(x: Any) -> Any:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which costs less."""
    return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()


# TensorRT has layers for these two, which it fuses into convolutions.
elementwise("Relu", "nn.relu", _USUAL | T.EXACT | T.ANY_INTEGER, FLOATS, lambda x: x.maximum(0))
elementwise("LeakyRelu", "nn.leakyrelu", _USUAL, FLOATS, lambda x, *, alpha=0.01: _prelu(x, alpha))

activation("PRelu", _prelu, _USUAL | T.SAME_TYPES)
activation("Elu", lambda x, *, alpha=1.0: _elu(x, x, alpha))
activation("Selu", lambda x, *, alpha=1.67326319, gamma=1.05070102: _elu(x, x, alpha) * gamma)
activation("HardSigmoid", _hard_sigmoid)
activation("HardSwish", lambda x: x * _hard_sigmoid(x, alpha=1 / 6))
activation("Swish", lambda x, *, alpha=1.0: x * (x if alpha == 1 else x * alpha).sigmoid())
activation("Mish", lambda x: x * x.softplus().tanh())
activation("Softsign", lambda x: x / (x.abs() + 1))
activation(
    "Gelu", lambda x, *, approximate="": x.gelu_tanh() if approximate == "tanh" else x.gelu()
)
activation(None, lambda x: x * (((x * math.sqrt(0.5)).erf() + 1) * 0.5), relax="nn.gelu")
activation(None, _gelu_tanh, relax="nn.gelu_tanh")
activation(None, lambda x: x * x.sigmoid(), relax="nn.silu")
# These stay in FP32. ONNX defines Celu for no other type, and a rounded input could cross alpha.
activation("Celu", lambda x, *, alpha=1.0: _elu(x, x / alpha, alpha), T.EPILOGUE)
activation("ThresholdedRelu", lambda x, *, alpha=1.0: (x > alpha).where(x, 0), T.EPILOGUE)

define("ThresholdedRelu", schema_from=10)  # It was experimental until then.
define("Shrink", T.HAS_CONVERTER)
