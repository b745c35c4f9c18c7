"""Activations, as formulas. One here compiles and fuses on every target, and runs in numpy."""

import math
from collections.abc import Callable
from typing import Any

from harness.ops.dtypes import FLOATS
from harness.ops.elementwise import elementwise
from harness.ops.registry import Trait, define

_USUAL = Trait.EPILOGUE | Trait.FP16_SAFE
Formula = Callable[..., Any]


def activation(
    onnx: str | None, relax: str | None = None, traits: Trait = _USUAL, tensorrt: bool = False
) -> Callable[[Formula], Formula]:
    """With `tensorrt`, TensorRT gets the operator itself, and not its formula."""

    def register(formula: Formula) -> Formula:
        elementwise(onnx, relax, traits, FLOATS if tensorrt else frozenset(), formula)
        return formula

    return register


@activation("Relu", "nn.relu", _USUAL | Trait.EXACT | Trait.ANY_INTEGER, tensorrt=True)
def relu(x: Any) -> Any:
    return x.maximum(0)


@activation("PRelu", traits=_USUAL | Trait.SAME_TYPES)
def prelu(x: Any, slope: Any) -> Any:
    return (x < 0).where(x * slope, x)


@activation("LeakyRelu", "nn.leakyrelu", tensorrt=True)
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return prelu(x, alpha)


def _expm1(x: Any) -> Any:
    """Near zero, exp(x) - 1 would have few digits left in FP16."""
    half = (x * 0.5).tanh()
    return half * -2 / (half - 1)


@activation("Elu")
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    return (x < 0).where(_expm1(x) * alpha, x)


@activation("Celu", traits=Trait.EPILOGUE)  # ONNX defines it for float32 alone.
def celu(x: Any, *, alpha: float = 1.0) -> Any:
    return (x < 0).where(_expm1(x / alpha) * alpha, x)


@activation("Selu")
def selu(x: Any, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return elu(x, alpha=alpha) * gamma


@activation("ThresholdedRelu", traits=Trait.EPILOGUE)  # In FP16, a rounded input could jump.
def thresholded_relu(x: Any, *, alpha: float = 1.0) -> Any:
    return (x > alpha).where(x, 0)


@activation("HardSigmoid")
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return (x * alpha + beta).maximum(0).minimum(1)


@activation("HardSwish")
def hard_swish(x: Any) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation(None, "nn.silu")
@activation("Swish")
def swish(x: Any, *, alpha: float = 1.0) -> Any:
    return x * (x if alpha == 1 else x * alpha).sigmoid()


@activation("Mish")
def mish(x: Any) -> Any:
    return x * x.softplus().tanh()


@activation("Softsign")
def softsign(x: Any) -> Any:
    return x / (x.abs() + 1)


@activation("Gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    return x.gelu_tanh() if approximate == "tanh" else x.gelu()


@activation(None, "nn.gelu")
def gelu_erf(x: Any) -> Any:
    return x * (((x * math.sqrt(0.5)).erf() + 1) * 0.5)


@activation(None, "nn.gelu_tanh")
def gelu_tanh(x: Any) -> Any:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which costs less."""
    return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()


define("ThresholdedRelu", schema_from=10)  # It was experimental until then.
define("Shrink", Trait.HAS_CONVERTER)
