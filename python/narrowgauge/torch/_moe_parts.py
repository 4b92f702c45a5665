"""What a mixture is built from: packed, unpacked again, and stored."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import torch

from narrowgauge import _core, _moe_options, _values
from narrowgauge._moe_options import ClampedGate, Experts, Router, Routing
from narrowgauge._weight import wrap
from narrowgauge.torch import _state

_PRODUCTS = ("gate", "up", "down")
_VECTORS = {Experts: ("gate_bias", "up_bias", "down_bias"), Router: ("bias", "selection_bias")}

Described = TypeVar("Described", Experts, Router)


class MoeParts(NamedTuple):
    experts: Experts
    router: Router | None
    shared: Experts | None
    shared_gate: Any


class PackedParts:
    """The experts' codes are only in the packed layer. All that is small stays on the host too."""

    def __init__(
        self,
        parts: MoeParts,
        device: _core.Device,
        math: _core.Math,
        allocator: _core.HostedAllocator,
    ) -> None:
        experts = _values.instance("experts", parts.experts, Experts)._native()
        options = _moe_options.native_options(parts.router, parts.shared, parts.shared_gate)
        options.math = math
        self.native = _core.pack_moe(experts, device, options, allocator)

        self._experts = _ExpertsRecord(parts.experts, experts)
        self._shared = None
        if parts.shared and options.shared:
            self._shared = _ExpertsRecord(parts.shared, options.shared)
        self._shared_gate = _state.host_copy("shared_gate", parts.shared_gate)
        self._router = None
        if parts.router:
            weight = wrap(_moe_options._weight("a router's weight", parts.router.weight))
            self._router = _with_copied_vectors(parts.router, weight=weight)
        self.outline = (
            f"experts={self.native.experts}, hidden_size={self.native.hidden_size}, "
            f"inner_size={experts.up[0].out_features}, "
            f"top_k={parts.router.routing.top_k if parts.router else None}, "
            f"shared={parts.shared is not None}"
        )

    def experts(self) -> Experts:
        return self._experts.unpack(self.native, shared=False)

    def shared(self) -> Experts | None:
        return self._shared.unpack(self.native, shared=True) if self._shared else None

    def shared_gate(self) -> torch.Tensor | None:
        return _state.host_copy("shared_gate", self._shared_gate)

    def router(self) -> Router | None:
        return _with_copied_vectors(self._router) if self._router else None


class _ExpertsRecord:
    def __init__(self, given: Experts, native: _core.MoeExperts) -> None:
        self._unpacker = _core.ExpertUnpacker(native)
        self._count = len(native.up)
        self._products = [name for name in _PRODUCTS if getattr(given, name) is not None]
        self._rest = _with_copied_vectors(given, gate=None, up=None, down=None)

    def unpack(self, layer: _core.Moe, *, shared: bool) -> Experts:
        weights = {}
        for name in self._products:
            product = _core.ExpertProduct[name]
            weights[name] = [
                wrap(self._unpacker.unpack(layer, shared, product, expert))
                for expert in range(self._count)
            ]
        return _with_copied_vectors(self._rest, **weights)


def _with_copied_vectors(described: Described, **changes: Any) -> Described:
    kind = Experts if isinstance(described, Experts) else Router
    for name in _VECTORS[kind]:
        changes[name] = _state.host_copy(name, getattr(described, name))
    return dataclasses.replace(described, **changes)


def write(writer: _state.Writer, parts: MoeParts) -> None:
    """Takes unpacked parts, whose weights are all `QuantizedWeight`s."""
    _write_experts(writer, "experts", parts.experts)
    if parts.shared:
        _write_experts(writer, "shared", parts.shared)
    writer.add_tensor("shared_gate", parts.shared_gate)
    if parts.router:
        writer.settings["router"] = _plain_fields(parts.router.routing)
        writer.add_weight("router.weight", parts.router.weight)
        for name in _VECTORS[Router]:
            writer.add_tensor(f"router.{name}", getattr(parts.router, name))


def read(reader: _state.Reader) -> MoeParts:
    router = None
    if "router" in reader.settings:
        vectors = {name: reader.tensors.get(f"router.{name}") for name in _VECTORS[Router]}
        routing = Routing(**reader.settings["router"])
        router = Router(reader.weight("router.weight"), routing, **vectors)
    return MoeParts(
        experts=_read_experts(reader, "experts"),
        router=router,
        shared=_read_experts(reader, "shared") if "shared" in reader.settings else None,
        shared_gate=reader.tensors.get("shared_gate"),
    )


def _write_experts(writer: _state.Writer, role: str, experts: Experts) -> None:
    writer.settings[role] = {
        "count": len(experts.up),
        "activation": experts.activation,
        "clamped_gate": _plain_fields(experts.clamped_gate) if experts.clamped_gate else None,
    }
    for product in _PRODUCTS:
        for index, weight in enumerate(getattr(experts, product) or ()):
            writer.add_weight(f"{role}.{index}.{product}", weight)
    for name in _VECTORS[Experts]:
        writer.add_tensor(f"{role}.{name}", getattr(experts, name))


def _read_experts(reader: _state.Reader, role: str) -> Experts:
    settings = reader.settings[role]
    fields: dict[str, Any] = {
        name: reader.tensors.get(f"{role}.{name}") for name in _VECTORS[Experts]
    }
    for product in _PRODUCTS:
        if reader.has_weight(f"{role}.0.{product}"):
            indices = range(settings["count"])
            fields[product] = [reader.weight(f"{role}.{index}.{product}") for index in indices]
    if settings["clamped_gate"]:
        fields["clamped_gate"] = ClampedGate(**settings["clamped_gate"])
    return Experts(activation=settings["activation"], **fields)


def _plain_fields(options: Routing | ClampedGate) -> dict[str, Any]:
    """Options may hold the scalars of NumPy or torch, which JSON may not."""
    fields = dataclasses.asdict(options).items()
    return {name: value.item() if hasattr(value, "item") else value for name, value in fields}
