"""Quantized weights."""

from __future__ import annotations

import numbers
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
        columns: int | None = None,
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
        Packed int4 is two's complement.

        Args:
            columns: K, for packed codes. Packed int4 needs it, and so does an odd K.
            scales: `[blocks along N, blocks along K]`, of the scheme's scale type. A single
                float32, float16 or bfloat16 scale may be a number.
            zeros: Like the scales: int8 in the codes' signed range, or offsets.
            outer_scales: float32, per row or per tensor: NVFP4's global scale, AWQ's alpha.
                A single one may be a number.
            groups: int32 `[K]`: the group of each input, for GPTQ's act-order.
            input_multipliers: `[K]`: AWQ's pre-quant scale.
            input_scale: A calibrated scale for the activations, not its reciprocal.
            input_zero_point: Goes with `input_scale`, if the activations have zero points.
        """
        native = native_scheme(scheme)
        element = native.weights.element if native.weights else None
        scale_type = native.weights.scale_type if native.weights else "float32"
        tensors = _core.WeightTensors(_codes(codes, element, columns))
        tensors.scales = _scales("scales", scales, scale_type)
        tensors.zeros = _part("zeros", zeros, "int8 or floats")
        tensors.outer_scales = _scales("outer_scales", outer_scales, "float32")
        tensors.groups = _groups(groups)
        tensors.input_multipliers = _part("input_multipliers", input_multipliers, "floats")
        tensors.input_scale = _values.optional_real("input_scale", input_scale)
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


def _codes(codes: Any, element: str | None, columns: int | None) -> _core.Tensor:
    if columns is not None:
        columns = _values.integer("columns", columns)
    elif element == "int4" and _arrays.is_uint8(codes):
        raise InvalidArgument(
            "int4 codes in uint8 are ambiguous: convert unsigned codes, one to a byte, with "
            "weights.to_signed, or give columns=K if they are two's complement, two to a byte"
        )
    tensor = _named_view("codes", codes, element or "floats", columns)
    if columns is not None and tensor.shape[-1:] != [columns]:
        raise InvalidArgument(f"columns is {columns}, but the codes have shape {tensor.shape}")
    return tensor


def _scales(name: str, scales: Any, dtype: str) -> _core.Tensor | None:
    if isinstance(scales, numbers.Real) and dtype in _values.DTYPES:
        scales = np.full(1, _values.real(name, scales), dtype)
    return _part(name, scales, dtype)


def _groups(groups: Any) -> _core.Tensor | None:
    """A copy, because these index memory and must stay as they were when checked."""
    tensor = _part("groups", groups, "int32")
    if tensor is None or not tensor.device.is_host:
        return tensor
    return _arrays.view(_arrays.to_numpy(tensor).copy())


def _part(name: str, array: Any, holds: str) -> _core.Tensor | None:
    return None if array is None else _named_view(name, array, holds)


def _named_view(name: str, array: Any, holds: str, columns: int | None = None) -> _core.Tensor:
    try:
        return _arrays.host_view(array, holds, columns)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name} must be an array of {holds}: {error}") from None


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
