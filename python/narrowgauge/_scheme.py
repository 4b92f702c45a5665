"""Number formats, as values."""

from __future__ import annotations

import dataclasses

from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How one operand is quantized: value = (code - zero) x scale x outer scale.

    Attributes:
        element: "int8", "int4", "float8_e4m3fn", "float8_e5m2" or "float4_e2m1fn".
        block: The rows and columns that share a scale; 0 covers a whole axis.
        scale_type: A float type, "float8_e8m0fnu", "float8_e4m3fn", or "uint8" for QServe.
        zero_points: "none", "integer", or "offset" for code x scale + zero.
        outer_block: (1, 0) or (0, 0), for a second, float32 scale per row or per tensor.
        scale_rule: For e8m0 scales: "ratio_ceil", "floor", "rounded" or "ceil".
    """

    element: str
    _: dataclasses.KW_ONLY
    block: tuple[int, int] = (1, 0)
    scale_type: str = "float32"
    zero_points: str = "none"
    outer_block: tuple[int, int] | None = None
    scale_rule: str = "ratio_ceil"

    def __post_init__(self) -> None:
        # A dtype object and its name must give equal values, and so must a list and a tuple.
        native = self._native()
        object.__setattr__(self, "element", native.element)
        object.__setattr__(self, "scale_type", native.scale_type)
        object.__setattr__(self, "block", tuple(self.block))
        if self.outer_block is not None:
            object.__setattr__(self, "outer_block", tuple(self.outer_block))

    def _native(self) -> _core.Quantization:
        native = _core.Quantization()
        native.element = _values.element_name(self.element)
        native.block = _native_block(self.block)
        native.scale_type = _values.element_name(self.scale_type)
        native.zero_points = _values.choice("zero_points", self.zero_points, _core.ZeroPoints)
        native.outer_block = None if self.outer_block is None else _native_block(self.outer_block)
        native.scale_rule = _values.choice("scale_rule", self.scale_rule, _core.ScaleRule)
        return native

    @classmethod
    def _of(cls, native: _core.Quantization) -> Quantization:
        outer = native.outer_block
        return cls(
            native.element,
            block=(native.block.rows, native.block.columns),
            scale_type=native.scale_type,
            zero_points=native.zero_points.name,
            outer_block=None if outer is None else (outer.rows, outer.columns),
            scale_rule=native.scale_rule.name,
        )


def require_quantization(name: str, value: object) -> None:
    if not isinstance(value, Quantization):
        raise InvalidArgument(
            f'{name} must be a Quantization, such as Quantization("int8"), but is {value!r:.80}'
        )


def _native_block(block: tuple[int, int]) -> _core.Block:
    return _core.Block(*(_values.integer("a block", each) for each in _values.pair("block", block)))


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The number format of a product. An absent side is left in floating point."""

    weights: Quantization | None = None
    activations: Quantization | None = None

    def __post_init__(self) -> None:
        if isinstance(self.weights, str) and self.weights in _core.Scheme.names():
            raise InvalidArgument(
                f"Scheme takes Quantizations; for a preset, use Scheme.named({self.weights!r})"
            )
        for name, side in (("weights", self.weights), ("activations", self.activations)):
            if side is not None:
                require_quantization(f"a scheme's {name}", side)

    @classmethod
    def named(cls, name: str) -> Scheme:
        """A preset, such as "w4a16". `dataclasses.replace` makes variants of it."""
        return cls._of(native_scheme(name))

    def __str__(self) -> str:
        """A description for people: the nearest preset, and whatever differs from it."""
        return self._native().name

    def _native(self) -> _core.Scheme:
        native = _core.Scheme()
        native.weights = self.weights._native() if self.weights else None
        native.activations = self.activations._native() if self.activations else None
        return native

    @classmethod
    def _of(cls, native: _core.Scheme) -> Scheme:
        sides = (native.weights, native.activations)
        return cls(*(None if side is None else Quantization._of(side) for side in sides))


def native_scheme(
    scheme: str | Scheme, group_size: int | None = None, weight_only: bool = False
) -> _core.Scheme:
    if not isinstance(scheme, str | Scheme):
        names = ", ".join(_core.Scheme.names())
        raise InvalidArgument(
            f"a scheme must be a Scheme or one of the names {names}, but is {scheme!r:.80}"
        )
    native = _core.Scheme.named(scheme) if isinstance(scheme, str) else scheme._native()
    if weight_only:
        native.activations = None
    if group_size is not None:
        native = native.with_group_size(_values.integer("group_size", group_size))
    return native
