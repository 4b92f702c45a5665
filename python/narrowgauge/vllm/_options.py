"""The settings under "narrowgauge" in vLLM's `--additional-config`."""

from __future__ import annotations

import dataclasses

from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument


@dataclasses.dataclass(frozen=True)
class Options:
    weight_only: bool = False
    math: str = "exact"

    def __post_init__(self) -> None:
        _values.instance("weight_only", self.weight_only, bool)
        _values.choice("math", self.math, _core.Math)

    @classmethod
    def parse(cls, settings: object) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(settings, dict) or not set(settings) <= set(known):
            raise InvalidArgument(
                f'"narrowgauge" in the additional config takes {" and ".join(known)}, '
                f"but is {settings!r:.80}"
            )
        return cls(**settings)
