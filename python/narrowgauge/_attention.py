"""Attention on queries, keys and values that have been projected."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

from narrowgauge import _arrays, _attention_batch, _contexts, _core, _kv_cache, _values
from narrowgauge._activations import Quantizer, as_quantizer
from narrowgauge._attention_batch import AttentionBatch
from narrowgauge._attention_options import Options
from narrowgauge._errors import DeviceError, InvalidArgument
from narrowgauge._kv_cache import CacheLayer, KvCache
from narrowgauge._scheme import Quantization
from narrowgauge.distributed import Parallel, in_step


@dataclasses.dataclass(frozen=True)
class Limits:
    """The steps that a layer is prepared for. Each flag allows one more thing, with its kernels."""

    rows: int
    """The most in one batch, padding and other context ranks' included."""
    dtype: object
    _: dataclasses.KW_ONLY
    sequences: int = 1
    keys: int = 0
    """The most that one sequence has cached."""
    cache: KvCache | None = None
    """None for uncached batches."""
    layer: int = 0
    padded_rows: bool = False
    key_masks: bool = False
    masks: bool = False
    trees: bool = False
    log_sums: bool = False

    def _native(self) -> _core.AttentionLimits:
        """It must not outlive the cache."""
        limits = _core.AttentionLimits()
        limits.dtype = _values.dtype_name(self.dtype)
        for name in ("rows", "sequences", "keys", "layer"):
            setattr(limits, name, _values.integer(name, getattr(self, name)))
        for name in ("padded_rows", "key_masks", "masks", "trees", "log_sums"):
            setattr(limits, name, bool(getattr(self, name)))
        if self.cache is not None:
            limits.cache = _kv_cache.unwrap(self.cache)
        return limits


class Preparable(Protocol):
    def prepare(self, context: _core.Context, limits: _core.AttentionLimits, /) -> None: ...


class Call:
    """Brings a call's host arrays to the GPU, if that is where it runs, and its results back."""

    def __init__(self, context: _core.Context, device: _core.Device) -> None:
        self.context = context
        self._device = device
        # The copies must outlive the work.
        self._inputs: list[_core.Tensor] = []
        self._outputs: list[tuple[_core.Tensor, _core.Tensor]] = []

    def input(self, array: Any) -> _core.Tensor:
        tensor = _arrays.view(array)
        if self._is_in_place(tensor):
            return tensor
        copy = self.context.allocate(tensor.dtype, tensor.shape)
        self.context.copy(tensor, copy)
        self._inputs.append(copy)
        return copy

    def optional_input(self, array: Any) -> _core.Tensor | None:
        return None if array is None else self.input(array)

    def output(self, array: Any) -> _core.Tensor:
        tensor = _arrays.view(array)
        if self._is_in_place(tensor):
            return tensor
        copy = self.context.allocate(tensor.dtype, tensor.shape)
        self._outputs.append((tensor, copy))
        return copy

    def finish(self) -> None:
        for tensor, copy in self._outputs:
            self.context.copy(copy, tensor)
        if self._inputs:
            self.context.synchronize()

    def _is_in_place(self, tensor: _core.Tensor) -> bool:
        return self._device.is_host or not tensor.device.is_host


class AttendingLayer:
    """What all layers that attend have. Threads may share one.

    On a GPU, calls are queued on torch's current stream, or without torch on the default stream.
    Floats on the host are copied there, and the result is copied back.
    """

    def __init__(
        self,
        native: Preparable,
        device: _core.Device,
        threads: int | None,
        parallel: Parallel | None,
    ) -> None:
        self._preparable = native
        self._parallel = parallel
        self._device = device
        self._threads = _values.thread_count(threads)
        # A captured graph uses a context's scratch even after the context's thread has ended.
        self._prepared: set[_core.Context] = set()

    @property
    def device(self) -> str:
        return self._device.name

    def prepare(self, limits: Limits) -> None:
        """Compiles kernels and reserves scratch for this thread and the current stream.

        After it, calls within the limits neither compile, take more scratch nor synchronize.
        """
        native = _values.instance("limits", limits, Limits)._native()
        with self._call() as call:
            self._preparable.prepare(call.context, native)
        if not self._device.is_host:
            self._prepared.add(call.context)

    @contextlib.contextmanager
    def _call(self) -> Iterator[Call]:
        call = Call(_contexts.current(self._device, self._threads), self._device)
        try:
            with in_step(self._parallel):
                yield call
            call.finish()
        except DeviceError:
            _contexts.refuse_if_capturing(self._device)
            raise


class CachingLayer(AttendingLayer):
    def __init__(
        self,
        native: Preparable,
        device: _core.Device,
        needs: _core.CacheLayer,
        threads: int | None,
        parallel: Parallel | None,
    ) -> None:
        super().__init__(native, device, threads, parallel)
        self._needs = CacheLayer._of(needs)

    @property
    def cache_layer(self) -> CacheLayer:
        """What it needs of a `KvCache`. `dataclasses.replace` may add codes and their scales."""
        return self._needs

    def __repr__(self) -> str:
        return f"{type(self).__name__}(cache_layer={self._needs}, device={self.device!r})"


def step_of(batch: AttentionBatch, layer: int) -> _core.AttentionStep:
    return _core.AttentionStep(_attention_batch.unwrap(batch), _values.integer("layer", layer))


class Attention(CachingLayer):
    """Clips, normalises and rotates queries, keys and values, caches the last two, and attends."""

    def __init__(
        self, options: Options, *, device: str = "cpu", threads: int | None = None
    ) -> None:
        self._options = _values.instance("options", options, Options)
        self._layer = _core.Attention(options._native(), _core.Device.named(str(device)))
        self._heads = self._layer.heads.query
        super().__init__(
            self._layer, self._layer.device, self._layer.cache_layer(), threads, options.parallel
        )

    def __call__(
        self,
        batch: AttentionBatch,
        queries: Any,
        keys: Any = None,
        values: Any = None,
        *,
        layer: int = 0,
        log_sums: bool = False,
        to: Quantizer | Quantization | None = None,
    ) -> Any:
        """Returns an array like `queries`, but with heads of the values' size.

        Arrays are `[..., heads x size]` or `[..., heads, size]`, and the leading axes are the
        batch's rows. A token that sees no key gives zeros, and so does padding.

        Args:
            batch: A reading one for cross attention, and otherwise appending or uncached.
            queries: From NumPy or torch, in float32, float16 or bfloat16.
            keys: None for cross attention.
            values: Likewise, and for a latent layer.
            layer: Its number in the batch's cache.
            log_sums: Also returns the logarithms of the softmax's denominators, in float32
                `[..., heads]`.
            to: Makes the result a `QuantizedTensor` `[..., heads x size]`, as `ops.quantize` would.
                The queries must then be on the layer's device.
        """
        if log_sums and to is not None:
            raise InvalidArgument("log_sums serve to merge floats, so to must be None")
        with self._call() as call:
            step = step_of(batch, layer)
            source = call.input(queries)
            inputs = _core.AttentionInputs(
                source, call.optional_input(keys), call.optional_input(values)
            )
            heads, size = self._heads, self._needs.value_size or self._needs.key_size
            by_head = self._has_head_axis(source.shape, batch)
            rows = source.shape[: -2 if by_head else -1]

            if to is not None:
                quantizer = as_quantizer(to)
                codes = quantizer._allocate(queries, [*rows, heads * size])
                target, options = codes._native(), quantizer._options()
                self._layer.forward_quantized(call.context, step, inputs, target, options)
                return codes

            columns = [heads, size] if by_head else [heads * size]
            output = _arrays.empty(queries, [*rows, *columns], source.dtype)
            sums = _arrays.empty(queries, [*rows, heads], "float32") if log_sums else None
            native_sums = call.output(sums) if log_sums else None
            self._layer.forward(call.context, step, inputs, call.output(output), native_sums)
        return (output, sums) if log_sums else output

    def store(
        self, batch: AttentionBatch, keys: Any, values: Any = None, *, layer: int = 0
    ) -> None:
        """Caches the keys and values of an appending batch without attending, as an encoder's."""
        with self._call() as call:
            step = step_of(batch, layer)
            self._layer.store(call.context, step, call.input(keys), call.optional_input(values))

    def _has_head_axis(self, shape: list[int], batch: AttentionBatch) -> bool:
        heads = self._heads
        # With one head, an axis of 1 may also be that of a single row, or of padded tokens.
        could_be_rows = len(shape) == 2 or (len(shape) == 3 and batch._padded_tokens == 1)
        return shape[-2:] == [heads, self._options.head_size] and not (heads == 1 and could_be_rows)
