"""Quantized activations, and the recipe for making them."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Quantization, require_quantization


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Quantized activations on one device, in arrays of NumPy or torch.

    A block's columns run along `axis`, and its rows stand for all the other axes: (1, 0) is a scale
    per token, (1, b) per b elements, (0, 0) for the tensor, and (0, 1) per index of the axis.

    Attributes:
        codes: In the values' shape. Codes of 4 bits are uint8, two to a byte, low nibble first.
        scales: Flat if `scale_layout` is "swizzled_128x4" or "swizzled_8x4".
        zeros: int32, like the scales.
        outer_scales: float32 `[..., 1]` or `[1]`.
        sums: `[..., 1]`: each row's sum of the values before they were quantized.
        columns: The extent of the values' last axis, which the operations always set. Only codes
            of 4 bits read it, and without it they count two for each byte.
    """

    quantization: Quantization
    codes: Any
    scales: Any
    _: dataclasses.KW_ONLY
    zeros: Any = None
    outer_scales: Any = None
    sums: Any = None
    axis: int = -1
    scale_layout: str = "row_major"
    columns: int | None = None

    def __post_init__(self) -> None:
        require_quantization("quantization", self.quantization)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return tuple(self._codes().shape)

    def _codes(self) -> _core.Tensor:
        return _arrays.view(self.codes, self.quantization.element, self.columns)

    def _native(self) -> _core.QuantizedTensor:
        scales = _arrays.view(self.scales, self.quantization.scale_type)
        native = _core.QuantizedTensor(_format_of(self), self._codes(), scales)
        native.zeros = _arrays.optional_view(self.zeros)
        native.outer_scales = _arrays.optional_view(self.outer_scales)
        native.sums = _arrays.optional_view(self.sums)
        return native


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How to make a `QuantizedTensor` of floats. `Linear.input_quantizer` is a layer's own.

    Attributes:
        scale: A calibrated scale in place of the outermost computed one: a number, or float32 on
            the values' device, for the tensor or for each index of the axis.
        reciprocal: Whether values are multiplied by `scale` rather than divided.
        zero_point: Goes with `scale`.
        clamp: Limits that are applied first.
        upper_bound: For e4m3 per token: caps a token's largest magnitude, in vLLM's arithmetic.
        power_of_two_scales: Rounds the float32 scales of blocks up, as DeepSeek's ue8m0 does.
        sums: "float32" or "float16", to have row sums as well.
    """

    quantization: Quantization
    _: dataclasses.KW_ONLY
    axis: int = -1
    scale_layout: str = "row_major"
    scale: Any = None
    reciprocal: bool = False
    zero_point: int = 0
    clamp: tuple[float, float] | None = None
    upper_bound: float | None = None
    power_of_two_scales: bool = False
    sums: str | None = None

    def __post_init__(self) -> None:
        require_quantization("quantization", self.quantization)

    def _options(self) -> _core.QuantizeOptions:
        options = _core.QuantizeOptions()
        if self.scale is not None:
            is_number = isinstance(self.scale, numbers.Real)
            value = _values.real("scale", self.scale) if is_number else _arrays.view(self.scale)
            zero_point = _values.integer("zero_point", self.zero_point, _values.INT32)
            options.scale = _core.StaticScale(value, bool(self.reciprocal), zero_point)
        elif self.reciprocal or self.zero_point:
            raise InvalidArgument(
                "reciprocal and zero_point describe a scale, but there is none; got "
                f"reciprocal={self.reciprocal!r:.80} and zero_point={self.zero_point!r:.80}"
            )
        options.clamp = _values.clamp(self.clamp)
        options.upper_bound = _values.optional_real("upper_bound", self.upper_bound)
        options.power_of_two_scales = bool(self.power_of_two_scales)
        return options

    def _allocate(self, like: Any, shape: Sequence[int]) -> QuantizedTensor:
        """An uninitialised result, in arrays of the kind and on the device of `like`."""
        quantization = self.quantization
        scale_shape, outer_shape = _core.scale_shapes(_format_of(self), shape)
        has_zeros = quantization.zero_points != "none"
        return QuantizedTensor(
            quantization,
            _arrays.empty(like, shape, quantization.element),
            _arrays.empty(like, scale_shape, quantization.scale_type),
            zeros=_arrays.empty(like, scale_shape, "int32") if has_zeros else None,
            outer_scales=_arrays.empty(like, outer_shape, "float32") if outer_shape else None,
            sums=_arrays.empty(like, [*shape[:-1], 1], self.sums) if self.sums else None,
            axis=self.axis,
            scale_layout=self.scale_layout,
            columns=shape[-1],
        )


def _format_of(value: QuantizedTensor | Quantizer) -> _core.QuantizedFormat:
    axis = _values.integer("axis", value.axis, _values.INT32)
    layout = _values.scale_layout(value.scale_layout)
    return _core.QuantizedFormat(value.quantization._native(), axis, layout)


def as_quantizer(to: Quantizer | Quantization) -> Quantizer:
    if not isinstance(to, Quantizer | Quantization):
        raise InvalidArgument(f"expected a Quantizer or a Quantization, but got {to!r:.80}")
    return to if isinstance(to, Quantizer) else Quantizer(to)
