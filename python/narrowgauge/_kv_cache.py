"""The keys and values that attention keeps between calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from narrowgauge import _arrays, _contexts, _core, _values
from narrowgauge._errors import InvalidArgument

CODES = {"int8": "int8", "fp8": "float8_e4m3fn"}
"""From the users' names to the library's types."""


def codes_name(element: str | None) -> str | None:
    return next((name for name, known in CODES.items() if known == element), None)


@dataclasses.dataclass(frozen=True)
class CacheLayer:
    """What one attention layer keeps of each token."""

    key_value_heads: int
    key_size: int
    _: dataclasses.KW_ONLY
    value_size: int | None = None
    """If it is less than a key's."""
    latent: bool = False
    """Whether a value is the first channels of its key, and is not stored apart."""
    codes: str | None = None
    """Either "int8" or "fp8". By default, keys and values keep the activations' type."""
    key_scales: float | Sequence[float] = ()
    """Multiply the codes: one, or one for each head. Without them, each token gets its own."""
    value_scales: float | Sequence[float] = ()
    window: int | None = None
    """The most keys that a token sees, its own included. Pages behind it are freed."""
    sink_tokens: int = 0
    """So many of the window's keys are the sequence's first, which stay."""

    @classmethod
    def _of(cls, native: _core.CacheLayer) -> CacheLayer:
        return cls(
            native.key_value_heads,
            native.key_size,
            value_size=native.value_size,
            latent=native.latent,
            codes=codes_name(native.codes),
            key_scales=tuple(native.key_scales),
            value_scales=tuple(native.value_scales),
            window=native.window,
            sink_tokens=native.sink_tokens,
        )

    def _native(self) -> _core.CacheLayer:
        layer = _core.CacheLayer()
        layer.key_value_heads = _values.integer("key_value_heads", self.key_value_heads)
        layer.key_size = _values.integer("key_size", self.key_size)
        layer.latent = bool(self.latent)
        layer.key_scales = _scales("key_scales", self.key_scales)
        layer.value_scales = _scales("value_scales", self.value_scales)
        layer.sink_tokens = _values.integer("sink_tokens", self.sink_tokens)
        if self.value_size is not None:
            layer.value_size = _values.integer("value_size", self.value_size)
        if self.codes is not None:
            layer.codes = CODES[_values.one_of("codes", self.codes, CODES)]
        if self.window is not None:
            layer.window = _values.integer("window", self.window)
        return layer


class KvCache:
    """The keys and values of several sequences in several layers, on one device.

    Sequences are numbered from 0, start empty, and take pages from a pool as batches append to
    them. One thread may use it at a time.
    """

    def __init__(
        self,
        layers: Iterable[CacheLayer],
        tokens: int,
        *,
        sequences: int = 1,
        dtype: object = "float32",
        device: str = "cpu",
        page_tokens: int = 64,
        contiguous: bool = False,
        batch_tokens: int = 4096,
        rewind_tokens: int = 64,
    ) -> None:
        """Takes all of its memory at once.

        Args:
            layers: One for each attention layer that will use it.
            tokens: What it can hold, however they are spread over its sequences.
            sequences: How many there are.
            dtype: Of the activations.
            device: "cpu", "cuda", "cuda:N" or "reference".
            page_tokens: A power of two, 16 or more.
            contiguous: Gives each sequence one page of its own, in which it may grow to `tokens`.
            batch_tokens: Beside its windows, a windowed layer has room for so many new tokens.
            rewind_tokens: It also keeps enough for a sequence to be cut back by so many.
        """
        options = _core.CacheOptions()
        options.tokens = _values.integer("tokens", tokens)
        options.sequences = _values.integer("sequences", sequences)
        options.page_tokens = _values.integer("page_tokens", page_tokens)
        options.contiguous = bool(contiguous)
        options.batch_tokens = _values.integer("batch_tokens", batch_tokens)
        options.rewind_tokens = _values.integer("rewind_tokens", rewind_tokens)
        self._cache = _core.KvCache(
            _core.Device.named(str(device)),
            _values.dtype_name(dtype),
            _native_layers(layers),
            options,
        )

    @property
    def device(self) -> str:
        return self._cache.device.name

    @property
    def dtype(self) -> str:
        return self._cache.dtype

    @property
    def layers(self) -> tuple[CacheLayer, ...]:
        return tuple(map(CacheLayer._of, self._cache.layers))

    @property
    def sequences(self) -> int:
        return self._cache.sequences

    @property
    def nbytes(self) -> int:
        return self._cache.bytes

    def pages(self, layer: int = 0) -> int:
        """How many pages a layer has. They are numbered from 0."""
        return self._cache.pages(_values.integer("layer", layer))

    def length(self, sequence: int) -> int:
        """The tokens of a sequence, those behind a window included."""
        return self._cache.length(_values.integer("sequence", sequence))

    def truncate(self, sequence: int, length: int) -> None:
        """Forgets all but a sequence's first `length` tokens, and gives their pages back.

        It refuses if the window there has been freed, which it has not within `rewind_tokens` of
        the greatest length, nor within the latest batch.
        """
        number = _values.integer("sequence", sequence)
        self._cache.truncate(number, _values.integer("length", length))

    def release(self, sequence: int) -> None:
        """Empties a sequence, so that its number can serve another."""
        self.truncate(sequence, 0)

    def keep_path(self, sequence: int, length: int, path: Iterable[int]) -> None:
        """Like `truncate`, but the accepted `path` of a draft tree is kept too, and moved up.

        The path counts from the token at `length`, and ascends.
        """
        self._cache.keep_path(
            _contexts.current(self._cache.device),
            _values.integer("sequence", sequence),
            _values.integer("length", length),
            _values.integers("path", path, _values.INT32),
        )

    def fork(self, source: int, destination: int) -> None:
        """Makes `destination` hold what `source` holds. They share pages until one writes."""
        number = _values.integer("source", source)
        self._cache.fork(number, _values.integer("destination", destination))

    def reorder(self, parents: Iterable[int]) -> None:
        """Forks all at once, for beam search: sequence s gets what `parents[s]` held."""
        self._cache.reorder(_values.integers("parents", parents))

    def __repr__(self) -> str:
        return (
            f"KvCache(layers={len(self._cache.layers)}, sequences={self.sequences}, "
            f"nbytes={self.nbytes}, dtype={self.dtype!r}, device={self.device!r})"
        )


def unwrap(cache: KvCache) -> _core.KvCache:
    if not isinstance(cache, KvCache):
        raise InvalidArgument(f"expected a KvCache, but got a {type(cache).__name__}")
    return cache._cache


def _native_layers(layers: Iterable[CacheLayer]) -> list[_core.CacheLayer]:
    listed = list(layers) if isinstance(layers, Iterable) else None
    if listed is None or not all(isinstance(layer, CacheLayer) for layer in listed):
        raise InvalidArgument(f"layers must be a list of CacheLayer, but are {layers!r:.80}")
    return [layer._native() for layer in listed]


def _scales(name: str, scales: float | Sequence[float]) -> list[float]:
    return [_values.real(name, scale) for scale in _arrays.small_array(name, scales).flat]
