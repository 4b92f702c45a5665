"""The mixture of experts, and LoRA for it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from narrowgauge import _arrays, _contexts, _core, _values
from narrowgauge._errors import DeviceError, InvalidArgument
from narrowgauge._linear import KernelChoice, kernel_choice
from narrowgauge._moe_options import Experts, LowRank, Router, native_options
from narrowgauge.distributed import Parallel, in_step, native_parallel

Array = TypeVar("Array")


class Routes(NamedTuple):
    """Each token's experts and their weights, both `[..., slots]`."""

    ids: Any
    weights: Any


class Kernels(NamedTuple):
    """The kernels of the routed experts' two products."""

    up: KernelChoice
    down: KernelChoice


class Moe:
    """The weighted sum of each token's experts, packed for one device. Threads may share a layer.

    No token's values change another's result. On a GPU, calls are queued as those of `Linear` are,
    and the host never learns the routes.
    """

    def __init__(
        self,
        experts: Experts,
        router: Router | None = None,
        *,
        shared: Experts | None = None,
        shared_gate: Any = None,
        device: str = "cpu",
        math: str = "exact",
        threads: int | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        """Takes 1 to 1024 experts.

        Args:
            router: Without one, every call brings its routes.
            shared: One expert of any width, which every token passes.
            shared_gate: `[H]`. The shared expert's weight is the sigmoid of its product with the
                token, or else 1.
            parallel: Every rank gives all the experts, packs only its share, and gets the whole
                result; see docs/parallel.md.
        """
        self._device = _core.Device.named(str(device))
        self._threads = _values.thread_count(threads)
        # A captured graph uses a context's scratch even after the context's thread has ended.
        self._prepared: set[_core.Context] = set()
        options = native_options(router, shared, shared_gate)
        options.math = _values.choice("math", math, _core.Math)
        options.parallel = native_parallel(parallel)
        self._parallel = parallel
        self._top_k = options.router.routing.top_k if options.router else None
        native_experts = _values.instance("experts", experts, Experts)._native()
        self._layer = _core.Moe(native_experts, self._device, options)

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def experts(self) -> int:
        return self._layer.experts

    @property
    def hidden_size(self) -> int:
        return self._layer.hidden_size

    def __call__(
        self, x: Array, *, routes: tuple[Any, Any] | None = None, adapters: Adapters = None
    ) -> Array:
        """Maps `[..., H]` to the same, in an array of the kind, type and device of `x`.

        `x` is float32, float16 or bfloat16, from NumPy or anything with DLPack. If it is on the
        host and the layer on a GPU, it is copied there and the result is copied back.

        `routes` are integer ids and their weights, in place of the router's. A token may name an
        expert more than once, and a slot whose id is negative or too large is skipped.

        `adapters` is one `MoeAdapter` for all tokens, or a pair `(tokens, adapter or None)` for
        each run of tokens in turn. The leading axes count as one.
        """
        with in_step(self._parallel):
            given = None if routes is None else self._given(routes)
            y: Array = self._call(x, adapters, given=given)
        return y

    def with_routes(self, x: Array, *, adapters: Adapters = None) -> tuple[Array, Routes]:
        """A call's result, and the routes that the router chose for it, in the order of choice.

        `x` is from NumPy or torch. The ids are int32 and the weights float32.
        """
        if self._top_k is None:
            raise InvalidArgument("a layer without a router chooses no routes")
        shape = [*getattr(x, "shape", ())[:-1], self._top_k]
        routes = Routes(_arrays.empty(x, shape, "int32"), _arrays.empty(x, shape, "float32"))
        with in_step(self._parallel):
            return self._call(x, adapters, chosen=[_arrays.view(each) for each in routes]), routes

    def prepare(self, max_tokens: int, dtype: object, *, given_slots: int | None = None) -> None:
        """Compiles kernels and reserves scratch for this thread and the current stream.

        After it, calls on up to `max_tokens` tokens of `dtype` can be captured in a CUDA graph on
        that stream, which may then be replayed with any routes. Those are the router's or, with
        `given_slots`, the caller's with so many slots. The layer must outlive the graph.
        """
        self._prepare(self._layer, max_tokens, dtype, given_slots)

    def explain(self, tokens: int, dtype: object, *, given_slots: int | None = None) -> Kernels:
        """The kernels that a call on so many tokens of `dtype` gets."""
        count, name = _values.integer("tokens", tokens), _values.dtype_name(dtype)
        slots = _values.optional_integer("given_slots", given_slots)
        kernels = self._layer.explain(self._context(), count, name, slots)
        return Kernels(kernel_choice(kernels.up), kernel_choice(kernels.down))

    def __repr__(self) -> str:
        return (
            f"Moe(experts={self.experts}, top_k={self._top_k}, hidden_size={self.hidden_size}, "
            f"device={self.device!r})"
        )

    def _context(self) -> _core.Context:
        return _contexts.current(self._device, self._threads)

    def _prepare(
        self,
        target: _core.Moe | _core.MoeAdapter,
        max_tokens: int,
        dtype: object,
        given_slots: int | None,
    ) -> None:
        tokens, name = _values.integer("max_tokens", max_tokens), _values.dtype_name(dtype)
        context = self._context()
        target.prepare(context, tokens, name, _values.optional_integer("given_slots", given_slots))
        if not self._device.is_host:
            self._prepared.add(context)

    def _given(self, routes: tuple[Any, Any]) -> list[_core.Tensor]:
        if not isinstance(routes, tuple | list) or len(routes) != 2:
            raise InvalidArgument(f"routes must be ids and weights, but are {routes!r:.80}")
        ids, weights = (
            each if hasattr(each, "dtype") else _arrays.small_array("routes", each)
            for each in routes
        )
        id_type, weight_type = _values.type_name(ids.dtype), _values.type_name(weights.dtype)
        if not id_type.startswith("int"):
            raise InvalidArgument(f"the routes' ids must be signed integers, but are {id_type}")
        if not weight_type.startswith(("float", "bfloat", "int")):
            raise InvalidArgument(f"the routes' weights must be real, but are {weight_type}")
        if id_type == "int64":
            # So that an id which is out of range stays so.
            ids = ids.clip(-1, self.experts)
        return [_arrays.view(_as(ids, "int32")), _arrays.view(_as(weights, "float32"))]

    def _call(
        self,
        x: Any,
        adapters: Adapters,
        given: list[_core.Tensor] | None = None,
        chosen: list[_core.Tensor] | None = None,
    ) -> Any:
        context, source = self._context(), _arrays.view(x)
        runs = _adapter_runs(adapters, prod(source.shape[:-1]))
        write = functools.partial(self._forward, context, runs, given or [], chosen or [], source)
        try:
            return _arrays.write_like(x, source.shape, source.dtype, context, write)
        except DeviceError:
            _contexts.refuse_if_capturing(self._device)
            raise

    def _forward(
        self,
        context: _core.Context,
        runs: list[_core.MoeAdapterRun],
        given: list[_core.Tensor],
        chosen: list[_core.Tensor],
        x: _core.Tensor,
        y: _core.Tensor,
    ) -> None:
        def place(tensor: _core.Tensor) -> _core.Tensor:
            is_there = self._device.is_host or not tensor.device.is_host
            return tensor if is_there else context.allocate(tensor.dtype, tensor.shape)

        inputs, outputs = [x, *given], [y, *chosen]
        own_inputs, own_outputs = list(map(place, inputs)), list(map(place, outputs))
        _copy(context, inputs, own_inputs)
        own_x, *own_given = own_inputs
        own_y, *own_chosen = own_outputs
        self._layer.forward(context, own_x, own_y, _routes(own_given), _routes(own_chosen), runs)
        _copy(context, own_outputs, outputs)


class MoeAdapter:
    """LoRA for the routed experts and the router of one layer, whose weights stay as they are.

    Threads may share an adapter. On a GPU it is fastest if its matrices have the input's type.
    """

    def __init__(
        self,
        layer: Moe,
        *,
        gate: LowRank | None = None,
        up: LowRank | None = None,
        down: LowRank | None = None,
        router: LowRank | None = None,
    ) -> None:
        self._owner = _values.instance("layer", layer, Moe)
        parts = _core.MoeAdapterParts()
        parts.gate = _values.optional_native("gate", gate, LowRank)
        parts.up = _values.optional_native("up", up, LowRank)
        parts.down = _values.optional_native("down", down, LowRank)
        parts.router = _values.optional_native("router", router, LowRank)
        self._adapter = _core.MoeAdapter(layer._layer, parts)

    def prepare(self, max_tokens: int, dtype: object, *, given_slots: int | None = None) -> None:
        """Extends what `Moe.prepare` promises for these arguments to calls with this adapter.

        The adapter must outlive a graph that uses it.
        """
        self._owner._prepare(self._adapter, max_tokens, dtype, given_slots)


Adapters: TypeAlias = MoeAdapter | Iterable[tuple[int, MoeAdapter | None]] | None
"""One for all tokens, or for each run of tokens in turn its length and its adapter."""


def _adapter_runs(adapters: Adapters, tokens: int) -> list[_core.MoeAdapterRun]:
    if adapters is None:
        return []
    runs = adapters if isinstance(adapters, Iterable) else [(tokens, adapters)]
    return [_adapter_run(run) for run in runs]


def _adapter_run(run: Any) -> _core.MoeAdapterRun:
    match run:
        case (tokens, None | MoeAdapter() as adapter):
            count = _values.integer("the tokens of a run", tokens)
            return _core.MoeAdapterRun(count, adapter._adapter if adapter else None)
    raise InvalidArgument(
        "adapters must be a MoeAdapter, or pairs of a number of tokens and a MoeAdapter or None, "
        f"but there is {run!r:.80}"
    )


def _as(array: Any, dtype: str) -> Any:
    """An array of NumPy or torch in another type. Any other must have it already."""
    if _values.type_name(array.dtype) == dtype:
        return array
    if isinstance(array, np.ndarray):
        return array.astype(dtype)
    converted = _arrays.empty(array, array.shape, dtype)
    return converted.copy_(array.detach())


def _routes(tensors: list[_core.Tensor]) -> _core.MoeRoutes | None:
    return _core.MoeRoutes(*tensors) if tensors else None


def _copy(context: _core.Context, sources: list[_core.Tensor], targets: list[_core.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source is not target:
            context.copy(source, target)
