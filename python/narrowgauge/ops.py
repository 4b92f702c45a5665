"""Fused operations on activations.

Each takes NumPy arrays or torch tensors, runs on their device in one pass, and returns arrays of
the same kind. On a GPU it is queued on torch's current stream.
"""

import dataclasses
import math
from typing import Any

from narrowgauge import _arrays, _contexts, _core, _values
from narrowgauge._activations import QuantizedTensor, Quantizer, as_quantizer
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Quantization

__all__ = ["dequantize", "gated_activation", "norm", "quantize"]


def quantize(x: Any, to: Quantizer | Quantization) -> QuantizedTensor:
    source, quantizer = _arrays.view(x), as_quantizer(to)
    y = quantizer._allocate(x, source.shape)
    context = _contexts.current(source.device)
    _core.quantize_tensor(context, source, y._native(), quantizer._options())
    return y


def dequantize(x: QuantizedTensor, dtype: object = "float32") -> Any:
    if not isinstance(x, QuantizedTensor):
        raise InvalidArgument(f"expected a QuantizedTensor, but got a {type(x).__name__}")
    y = _arrays.empty(x.codes, x.shape, _values.dtype_name(dtype))
    target = _arrays.view(y)
    _core.dequantize_tensor(_contexts.current(target.device), x._native(), target)
    return y


def norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    kind: str = "rms",
    epsilon: float = 1e-5,
    axes: int = 1,
    one_pass: bool = False,
    residual: Any = None,
    to: Quantizer | Quantization | None = None,
) -> Any:
    """RMSNorm or LayerNorm. Returns the result, or with a residual, it and `x + residual`.

    Args:
        kind: "rms" or "layer".
        axes: How many trailing axes are normalised together.
        one_pass: Takes a LayerNorm's variance as TensorRT-LLM does, as mean(x²) - mean(x)², which
            loses its digits when the mean is far from zero.
        residual: Added to `x` first.
        to: Makes the result a `QuantizedTensor`. If its scales or outer scales are per token,
            the normalised axes are merged into one, so `[B, H, W]` with 2 gives `[B, H * W]`.
    """
    source = _arrays.view(x)
    options = _core.NormOptions()
    options.kind = _values.choice("kind", kind, _core.NormKind)
    options.epsilon = _values.real("epsilon", epsilon)
    options.axes = _values.integer("axes", axes, _values.INT32)
    options.weight = _arrays.optional_view(weight)
    options.bias = _arrays.optional_view(bias)
    options.one_pass = bool(one_pass)
    options.residual = _arrays.optional_view(residual)
    total = None if residual is None else _arrays.empty(x, source.shape, source.dtype)
    options.residual_sum = _arrays.optional_view(total)

    shape = source.shape
    if to is not None and 1 < axes <= len(shape) and _is_per_token(as_quantizer(to), len(shape)):
        shape = [*shape[:-axes], math.prod(shape[-axes:])]
        to = dataclasses.replace(as_quantizer(to), axis=-1)
    y, target, quantize_options = _output(x, shape, source.dtype, to)
    _core.norm(_contexts.current(source.device), source, target, options, *quantize_options)
    return y if residual is None else (y, total)


def gated_activation(
    x: Any, activation: str = "silu", *, to: Quantizer | Quantization | None = None
) -> Any:
    """activation(gate) * up, where the last axis of `x` is `[gate | up]`.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "identity". `to` makes the result a
    `QuantizedTensor`.
    """
    source, function = _arrays.view(x), _values.choice("activation", activation, _core.Activation)
    shape = [*source.shape[:-1], *(extent // 2 for extent in source.shape[-1:])]
    y, target, quantize_options = _output(x, shape, source.dtype, to)
    context = _contexts.current(source.device)
    _core.gated_activation(context, source, target, function, *quantize_options)
    return y


def _is_per_token(quantizer: Quantizer, rank: int) -> bool:
    blocks = (quantizer.quantization.block, quantizer.quantization.outer_block or ())
    return quantizer.axis in (-1, rank - 1) and (1, 0) in map(tuple, blocks)


def _output(
    like: Any, shape: list[int], dtype: str, to: Quantizer | Quantization | None
) -> tuple[Any, _core.Tensor | _core.QuantizedTensor, list[_core.QuantizeOptions]]:
    """The result to return, the library's view of it, and the options that go with that."""
    if to is None:
        floats = _arrays.empty(like, shape, dtype)
        return floats, _arrays.view(floats), []
    quantizer = as_quantizer(to)
    codes = quantizer._allocate(like, shape)
    return codes, codes._native(), [quantizer._options()]
