"""Rotary position embedding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import InvalidArgument


@dataclasses.dataclass(frozen=True)
class Rope:
    """Pair m of a head's channels turns by its token's position times base^(-2m / width).

    Attributes:
        width: So many channels of a head rotate, from `first_channel` on; even.
        scaling: A rule that changes the frequencies: one of the classes within this one.
        amplitude: Multiplies those channels. It is usually 1; for `Yarn`, its `gain()`; and for
            `LongRope`, sqrt(1 + ln(factor) / ln(original_context)).
        pairing: "halves" pairs channels m and m + width / 2, and "adjacent" 2m and 2m + 1. With
            ChatGLM's "two_dimensional", each of a token's two positions turns half of the width.
        sections: For M-RoPE: how many pairs each of a token's two or three positions turns.
        interleaved: Whether those take turns, with the first filling in for any that has run out,
            rather than follow one another.
    """

    @dataclasses.dataclass(frozen=True)
    class Linear:
        """Every frequency is divided by `factor`."""

        factor: float

        def _native(self) -> _core.LinearScaling:
            return _core.LinearScaling(_values.real("factor", self.factor))

    @dataclasses.dataclass(frozen=True)
    class Dynamic:
        """The base grows with a sequence that is n > 1 times as long as the original context.

        It is then g^(width / (width - 2)) times as large, with g = 1 + factor x (n - 1).
        """

        factor: float
        original_context: int

        def _native(self) -> _core.DynamicScaling:
            return _core.DynamicScaling(
                _values.real("factor", self.factor),
                _values.integer("original_context", self.original_context),
            )

    @dataclasses.dataclass(frozen=True)
    class Llama3:
        """Slows the pairs that make fewer than `low_turns` in the original context by `factor`.

        Those that make more than `high_turns` are left alone, and those between are blended by
        their turns.
        """

        factor: float = 8
        original_context: int = 8192
        _: dataclasses.KW_ONLY
        low_turns: float = 1
        high_turns: float = 4

        def _native(self) -> _core.Llama3Scaling:
            return _core.Llama3Scaling(*_blend_of(self))

    @dataclasses.dataclass(frozen=True)
    class Yarn:
        """As `Llama3`, but pairs are blended by their numbers."""

        factor: float
        original_context: int
        _: dataclasses.KW_ONLY
        low_turns: float = 1
        high_turns: float = 32
        whole_pairs: bool = True
        """Whether the blend is widened to begin and end at whole pairs."""

        def gain(self, strength: float = 1) -> float:
            """1 + 0.1 x strength x ln(factor), and at least 1. Configs call the strength mscale."""
            return self._native().gain(_values.real("strength", strength))

        def _native(self) -> _core.YarnScaling:
            return _core.YarnScaling(*_blend_of(self), bool(self.whole_pairs))

    @dataclasses.dataclass(frozen=True)
    class LongRope:
        """Each pair is slowed by its own factor: the long one, beyond the original context."""

        short_factors: Sequence[float]
        long_factors: Sequence[float]
        original_context: int
        _: dataclasses.KW_ONLY
        factor: float = 1
        """How many times that fits into the longest context. It sets only the usual amplitude."""

        def _native(self) -> _core.LongRopeScaling:
            return _core.LongRopeScaling(
                _factors("short_factors", self.short_factors),
                _factors("long_factors", self.long_factors),
                _values.integer("original_context", self.original_context),
                _values.real("factor", self.factor),
            )

    width: int
    _: dataclasses.KW_ONLY
    base: float = 10000
    scaling: Linear | Dynamic | Llama3 | Yarn | LongRope | None = None
    amplitude: float | None = None
    pairing: str = "halves"
    first_channel: int = 0
    sections: Sequence[int] | None = None
    interleaved: bool = False

    @property
    def _axes(self) -> int:
        if self.sections is not None:
            return len(self.sections)
        return 2 if self.pairing == "two_dimensional" else 1

    def _native(self) -> _core.Rope:
        rope = _core.Rope()
        rope.width = _values.integer("width", self.width)
        rope.base = _values.real("base", self.base)
        rope.amplitude = _values.optional_real("amplitude", self.amplitude)
        rope.pairing = _values.choice("pairing", self.pairing, _core.Pairing)
        rope.first_channel = _values.integer("first_channel", self.first_channel)
        if self.scaling is not None:
            rules = (Rope.Linear, Rope.Dynamic, Rope.Llama3, Rope.Yarn, Rope.LongRope)
            rope.scaling = _values.instance("scaling", self.scaling, *rules)._native()
        if self.sections is not None:
            pairs = _values.integers("sections", self.sections)
            rope.sections = _core.RopeSections(pairs, bool(self.interleaved))
        elif self.interleaved:
            raise InvalidArgument(
                "interleaved describes sections, but there are none; channels that are paired with "
                "their neighbours have pairing='adjacent'"
            )
        return rope


def _blend_of(rule: Rope.Llama3 | Rope.Yarn) -> tuple[float, float, float, int]:
    return (
        _values.real("factor", rule.factor),
        _values.real("low_turns", rule.low_turns),
        _values.real("high_turns", rule.high_turns),
        _values.integer("original_context", rule.original_context),
    )


def _factors(name: str, factors: Sequence[float]) -> list[float]:
    return [_values.real(name, factor) for factor in _arrays.small_array(name, factors).flat]
