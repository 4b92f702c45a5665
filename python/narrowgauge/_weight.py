"""Quantized weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Scheme, native_scheme


class QuantizedWeight:
    """The codes and scales of a matrix `[N, K]`, on the host. `quantize` makes one of floats."""

    def __init__(
        self,
        scheme: str | Scheme,
        codes: Any,
        scales: Any = None,
        *,
        zeros: Any = None,
        outer_scales: Any = None,
        groups: Any = None,
        input_multipliers: Any = None,
        input_scale: float | None = None,
        input_zero_point: int = 0,
    ) -> None:
        """Checks the caller's arrays, and shares their memory where it can.

        Codes and scales of 8 bits may come as their bytes, in uint8. Codes of 4 bits are
        ml_dtypes' int4 or float4_e2m1fn, or uint8 with two to a byte, low nibble first.

        Args:
            scales: `[blocks along N, blocks along K]`, of the scheme's scale type.
            zeros: Like the scales: int8 in the codes' signed range, or offsets.
            outer_scales: float32, per row or per tensor: NVFP4's global scale, AWQ's alpha.
            groups: int32 `[K]`: the group of each input, for GPTQ's act-order.
            input_multipliers: `[K]`: AWQ's pre-quant scale.
            input_scale: A calibrated scale for the activations, not its reciprocal.
            input_zero_point: Goes with `input_scale`, if the activations have zero points.
        """
        native = native_scheme(scheme)
        side = native.weights
        tensors = _core.WeightTensors(_arrays.host_view(codes, side.element if side else None))
        tensors.scales = _optional_view(scales, side.scale_type if side else None)
        tensors.zeros = _optional_view(zeros)
        tensors.outer_scales = _optional_view(outer_scales)
        tensors.groups = _optional_view(groups)
        tensors.input_multipliers = _optional_view(input_multipliers)
        tensors.input_scale = None if input_scale is None else float(input_scale)
        tensors.input_zero_point = _values.integer("a zero point", input_zero_point, _values.INT32)
        self._weight = _core.QuantizedWeight(native, tensors)

    @property
    def scheme(self) -> Scheme:
        return Scheme._of(self._weight.scheme)

    @property
    def shape(self) -> tuple[int, int]:
        return self._weight.out_features, self._weight.in_features

    def parts(self) -> dict[str, Any]:
        """Copies of all that it holds: `QuantizedWeight(w.scheme, **w.parts())` is the same."""
        tensors = self._weight.tensors
        names = ("codes", "scales", "zeros", "outer_scales", "groups", "input_multipliers")
        found = {name: getattr(tensors, name) for name in names}
        parts: dict[str, Any] = {
            name: _arrays.to_numpy(tensor).copy() for name, tensor in found.items() if tensor
        }
        if tensors.input_scale is not None:
            parts.update(input_scale=tensors.input_scale, input_zero_point=tensors.input_zero_point)
        return parts

    def dequantize(self) -> npt.NDArray[np.float32]:
        """The values that the codes stand for, without the input multipliers."""
        return _arrays.to_numpy(_core.dequantize(self._weight))

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={self.shape}, scheme={str(self.scheme)!r})"


def _optional_view(array: Any, element: str | None = None) -> _core.Tensor | None:
    return None if array is None else _arrays.host_view(array, element)


def wrap(native: _core.QuantizedWeight) -> QuantizedWeight:
    weight = QuantizedWeight.__new__(QuantizedWeight)
    weight._weight = native
    return weight


def unwrap(weight: QuantizedWeight) -> _core.QuantizedWeight:
    if not isinstance(weight, QuantizedWeight):
        raise InvalidArgument(
            f"expected a QuantizedWeight, such as quantize() gives, not a {type(weight).__name__}"
        )
    return weight._weight


def quantize(
    weight: Any, scheme: str | Scheme, *, group_size: int | None = None, weight_only: bool = False
) -> QuantizedWeight:
    """Rounds a float32, float16 or bfloat16 matrix `[N, K]` to the nearest codes of a scheme.

    `group_size` is the number of inputs that share a scale: a multiple of 32, or 0 for a whole row.
    `weight_only` leaves activations unquantized, whatever the scheme.
    """
    native = native_scheme(scheme, group_size, weight_only)
    return wrap(_core.quantize(_arrays.host_view(weight), native))
