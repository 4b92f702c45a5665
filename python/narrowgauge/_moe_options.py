"""What a mixture of E experts of width F, on tokens of H features, is built from."""

from __future__ import annotations

import dataclasses
from typing import Any

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._weight import QuantizedWeight, unwrap


@dataclasses.dataclass(frozen=True)
class Routing:
    """How a token's logits become its experts and their weights.

    The `top_k` largest scores are chosen, within the kept groups, and ties go to the lower index.

    Attributes:
        score: "softmax", "sigmoid" or Phi-MoE's "sparse_mixer", which takes `mixer_epsilon`.
        groups: The experts form so many equal runs, of which the best `kept_groups` take part.
        group_rank: "best" ranks a group by its largest score, and "best_two" by the sum of two.
        renormalize: Divides the chosen scores by their sum.
        factor: Multiplies the weights, last of all.
    """

    top_k: int
    _: dataclasses.KW_ONLY
    score: str = "softmax"
    groups: int = 1
    kept_groups: int = 1
    group_rank: str = "best"
    renormalize: bool = False
    factor: float = 1.0
    mixer_epsilon: float = 0.01

    @classmethod
    def named(
        cls, name: str, top_k: int, *, groups: int = 1, kept_groups: int = 1, factor: float = 1.0
    ) -> Routing:
        """One of the usual routings.

        They are "none", "renormalize", "device_limited", "device_limited_renormalize",
        "deepseek_v3", "gpt_oss" and "sparse_mixer". The fourth renormalizes and ignores the factor,
        unless `top_k` is 1.
        """
        given = cls(top_k, groups=groups, kept_groups=kept_groups, factor=factor)
        numbers = given._native()
        sizes = _core.RoutingSizes(
            numbers.top_k, numbers.groups, numbers.kept_groups, numbers.factor
        )
        named = _core.routing_named(_values.text("name", name), sizes)
        return dataclasses.replace(
            given,
            score=named.score.name,
            group_rank=named.group_rank.name,
            renormalize=named.renormalize,
            factor=named.factor,
        )

    def _native(self) -> _core.Routing:
        routing = _core.Routing()
        routing.top_k = _values.integer("top_k", self.top_k)
        routing.score = _values.choice("score", self.score, _core.RouterScore)
        routing.groups = _values.integer("groups", self.groups)
        routing.kept_groups = _values.integer("kept_groups", self.kept_groups)
        routing.group_rank = _values.choice("group_rank", self.group_rank, _core.GroupRank)
        routing.renormalize = bool(self.renormalize)
        routing.factor = _values.real("factor", self.factor)
        routing.mixer_epsilon = _values.real("mixer_epsilon", self.mixer_epsilon)
        return routing


@dataclasses.dataclass(frozen=True, eq=False)
class Router:
    """Gives each token a float32 logit for each expert, and routes it by them."""

    weight: Any
    """`[E, H]`, floats or a `QuantizedWeight`. It is never rounded, and on a GPU it is fastest in
    the type of the input."""
    routing: Routing
    _: dataclasses.KW_ONLY
    bias: Any = None
    """`[E]`, added to the logits."""
    selection_bias: Any = None
    """`[E]`, added to the scores to rank them, but not to the weights."""

    def _native(self) -> _core.MoeRouter:
        routing = _values.instance("routing", self.routing, Routing)._native()
        router = _core.MoeRouter(_weight("a router's weight", self.weight), routing)
        router.bias = _arrays.optional_parameter("bias", self.bias)
        router.selection_bias = _arrays.optional_parameter("selection_bias", self.selection_bias)
        return router


@dataclasses.dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's form of SwiGLU: (u + 1) g sigmoid(alpha g).

    g is the gate, at most `limit`, and u is the linear half, held within ±`limit`.
    """

    limit: float = 7.0
    alpha: float = 1.702

    def _native(self) -> _core.ClampedGate:
        return _core.ClampedGate(
            _values.real("limit", self.limit), _values.real("alpha", self.alpha)
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Experts:
    """Each computes down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x))).

    A weight is an array of floats with a first axis for the experts, or a list with a matrix or a
    `QuantizedWeight` for each.

    Attributes:
        gate, up: `[E, F, H]`, with biases `[E, F]`.
        down: `[E, H, F]`, with biases `[E, H]`.
        activation: "identity", "relu", "silu", "gelu" or "gelu_tanh". By default silu with a gate,
            and gelu without.
    """

    gate: Any = None
    up: Any
    down: Any
    gate_bias: Any = None
    up_bias: Any = None
    down_bias: Any = None
    activation: str | None = None
    clamped_gate: ClampedGate | None = None

    def _native(self) -> _core.MoeExperts:
        experts = _core.MoeExperts()
        experts.gate = [] if self.gate is None else _weights("gate", self.gate)
        experts.up = _weights("up", self.up)
        experts.down = _weights("down", self.down)
        experts.gate_bias = _arrays.optional_parameter("gate_bias", self.gate_bias)
        experts.up_bias = _arrays.optional_parameter("up_bias", self.up_bias)
        experts.down_bias = _arrays.optional_parameter("down_bias", self.down_bias)
        if self.activation is not None:
            experts.activation = _values.choice("activation", self.activation, _core.Activation)
        experts.clamped_gate = _values.optional_native(
            "clamped_gate", self.clamped_gate, ClampedGate
        )
        return experts


@dataclasses.dataclass(frozen=True, eq=False)
class LowRank:
    """LoRA for one product of every expert: expert e's weight W becomes W + scale B[e] A[e]."""

    a: Any
    """`[E, rank, K]`, or for the router `[rank, H]`. The rank may be 0."""
    b: Any
    """`[E, N, rank]`, or for the router `[E, rank]`."""
    _: dataclasses.KW_ONLY
    scale: float = 1.0
    """LoRA's alpha / rank."""

    def _native(self) -> _core.MoeAdapterPart:
        a, b = _arrays.parameter("a", self.a), _arrays.parameter("b", self.b)
        return _core.MoeAdapterPart(a, b, _values.real("scale", self.scale))


def _weight(name: str, weight: Any) -> _core.QuantizedWeight:
    if isinstance(weight, QuantizedWeight):
        return unwrap(weight)
    try:
        return _core.quantize(_arrays.parameter(name, weight), _core.Scheme.named("none"))
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {error}") from None


def _weights(name: str, weights: Any) -> list[_core.QuantizedWeight]:
    if isinstance(weights, list | tuple) and weights:
        return [_weight(f"{name} of expert {index}", each) for index, each in enumerate(weights)]
    shape = tuple(getattr(weights, "shape", ()))
    if len(shape) != 3 or shape[0] == 0:
        raise InvalidArgument(
            f"{name} must be an array [E, N, K] or a list of weights, for at least one expert, "
            f"but is a {type(weights).__name__}" + (f" of shape {list(shape)}" if shape else "")
        )
    return _weights(name, [weights[index] for index in range(shape[0])])


def native_options(
    router: Router | None, shared: Experts | None, shared_gate: Any
) -> _core.MoeOptions:
    options = _core.MoeOptions()
    options.router = _values.optional_native("router", router, Router)
    options.shared = _values.optional_native("shared", shared, Experts)
    options.shared_gate = _arrays.optional_parameter("shared_gate", shared_gate)
    return options
