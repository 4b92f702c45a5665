"""From the keywords that users give to the library's options."""

import dataclasses
import os
import secrets
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from narrowgauge import _core, _kv_cache, _locate
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Scheme, native_scheme
from narrowgauge._values import (
    UINT64,
    choice,
    dtype_name,
    integer,
    one_of,
    real,
    thread_count,
    token_ids,
)

KV_CACHES = ("float", *_kv_cache.CODES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """See `narrowgauge.load`."""

    adapter: str | os.PathLike[str] | None = None
    device: str = "auto"
    scheme: str | Scheme | None = None
    head_scheme: str | Scheme | None = None
    group_size: int | None = None
    weight_only: bool = False
    dtype: object = None
    kv_cache: str = "float"
    math: str = "exact"
    threads: int | None = None
    max_context: int | None = None

    def native(self, progress: Callable[[int, int], None] = lambda *_: None) -> _core.LoadOptions:
        """Any `progress`, the default too, gives Python its chance to notice Ctrl-C."""
        options = _core.LoadOptions()
        options.progress = progress
        options.math = choice("math", self.math, _core.Math)
        options.weight_only = bool(self.weight_only)
        options.threads = thread_count(self.threads)
        if self.adapter is not None:
            options.adapter = _locate.find_adapter(self.adapter)
        if self.device != "auto":
            options.device = _core.Device.named(str(self.device))
        if self.scheme is not None:
            options.scheme = native_scheme(self.scheme, self.group_size, self.weight_only)
        elif self.group_size is not None:
            raise InvalidArgument("a group size needs a scheme to apply to, such as w4a16")
        if self.head_scheme is not None:
            group_size = self.group_size if self._head_has_the_same_scheme() else None
            options.head_scheme = native_scheme(self.head_scheme, group_size, self.weight_only)
        if self.dtype is not None:
            options.dtype = dtype_name(self.dtype)
        if one_of("kv_cache", self.kv_cache, KV_CACHES) != "float":
            options.cache_codes = _kv_cache.CODES[self.kv_cache]
        if self.max_context is not None:
            options.max_context = integer("max_context", self.max_context)
        return options

    def _head_has_the_same_scheme(self) -> bool:
        """However each is spelled."""
        if self.scheme is None or self.head_scheme is None:
            return False
        blocks, head = (
            Scheme._of(native_scheme(scheme, weight_only=self.weight_only))
            for scheme in (self.scheme, self.head_scheme)
        )
        return blocks == head


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """See `Model.stream`."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop_tokens: Iterable[int] = ()
    beams: int = 1
    length_penalty: float = 1.0
    draft_tokens: int = 4

    def native(self) -> _core.GenerationOptions:
        options = _core.GenerationOptions()
        options.max_tokens = integer("max_tokens", self.max_tokens)
        options.temperature = real("temperature", self.temperature)
        options.top_k = integer("top_k", self.top_k)
        options.top_p = real("top_p", self.top_p)
        options.seed = (
            secrets.randbits(64) if self.seed is None else integer("seed", self.seed, UINT64)
        )
        options.stop_tokens = token_ids(self.stop_tokens)
        options.beams = integer("beams", self.beams)
        options.length_penalty = real("length_penalty", self.length_penalty)
        options.draft_tokens = integer("draft_tokens", self.draft_tokens)
        return options


def generation_options(**keywords: Any) -> _core.GenerationOptions:
    """Checked as far as they can be without a model."""
    known = [field.name for field in dataclasses.fields(GenerationOptions)]
    if unknown := [name for name in keywords if name not in known]:
        raise InvalidArgument(
            f"unknown keyword {unknown[0]!r}; choose from chat, {', '.join(known)}, draft"
        )
    options = GenerationOptions(**keywords).native()
    _core.check_generation_options(options)
    if options.temperature == 0 and (options.top_k > 1 or options.top_p < 1):
        warnings.warn(
            "top-k and top-p have no effect at temperature 0, which is greedy; "
            "give a temperature to sample",
            stacklevel=4,
        )
    return options
