"""TensorRT-LLM's tests of its mixture of experts, with their data and their tolerances."""

import dataclasses

import numpy as np
import pytest

import mixtures
import narrowgauge
from mixtures import with_parts, with_weights
from narrowgauge import Adapter, AdapterPart, Linear, Moe, MoeAdapter
from narrowgauge.moe import Experts, Router, Routing
from oracles import as_float64, normal

FP32, FP16, BF16 = "float32", "float16", "bfloat16"
GATED = {"swiglu": "silu", "geglu": "gelu"}
HIDDEN_SIZES = {None: 8, "fp8": 16, "int8": 64, "int4": 64, "fp4": 256}


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@dataclasses.dataclass(frozen=True)
class Case:
    experts: int = 4
    top_k: int = 1
    hidden: int | None = None
    inner: int | None = None
    activation: str = "gelu"
    bias: bool = True
    dtype: str = FP16
    codes: str | None = None
    routing: str = "none"

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = (each.name for each in fields if getattr(self, each.name) != each.default)
        return ",".join(f"{name}={getattr(self, name)}" for name in changed) or "default"

    @property
    def hidden_size(self):
        return self.hidden or HIDDEN_SIZES[self.codes]

    def tokens(self, *leading):
        shape = (*leading, self.hidden_size)
        return np.random.default_rng(1).uniform(-1, 1, shape).astype(self.dtype)

    def router(self):
        is_limited = self.routing.startswith("device_limited")
        sizes = {"groups": 8, "kept_groups": 3, "factor": 16} if is_limited else {}
        weight = normal(self.experts, self.hidden_size, seed=2).astype(self.dtype)
        return Router(weight, Routing.named(self.routing, self.top_k, **sizes))

    def float_experts(self, held_as=None):
        """Each expert's weight is a window on one pool, so that large ones cost little."""
        hidden, inner = self.hidden_size, self.inner or 4 * self.hidden_size
        generator, is_gated = np.random.default_rng(3), self.activation in GATED

        def draw(count, deviation=1.0):
            if self.codes in ("int8", "int4"):
                return generator.uniform(-1, 1, count)
            return deviation * generator.standard_normal(count, np.float32)

        def weights(rows, columns, factor):
            pool = factor * draw(rows * columns + self.experts, (2 / rows) ** 0.5)
            pool = pool.astype(self.dtype).astype(held_as or self.dtype)
            windows = (pool[first : first + rows * columns] for first in range(self.experts))
            return [window.reshape(rows, columns) for window in windows]

        def biases(rows):
            has_bias = self.bias and self.codes not in ("fp8", "fp4")
            return draw((self.experts, rows)).astype(self.dtype) if has_bias else None

        factor = 0.5**0.5 if is_gated else 1
        return Experts(
            gate=weights(inner, hidden, factor) if is_gated else None,
            up=weights(inner, hidden, factor),
            down=weights(hidden, inner, 1),
            gate_bias=biases(inner) if is_gated else None,
            up_bias=biases(inner),
            down_bias=biases(hidden),
            activation=GATED.get(self.activation, self.activation),
        )

    def stored_experts(self):
        floats = self.float_experts()
        if self.codes in ("int8", "int4"):
            scheme = "w8a16" if self.codes == "int8" else "w4a16"
            return mixtures.quantized(floats, scheme, group_size=0)
        if self.codes is None:
            return floats
        experts = mixtures.quantized(floats, "w8a8-fp8-tensor" if self.codes == "fp8" else "nvfp4")
        scales = {"gate": 1, "up": 1, "down": 1}
        if self.codes == "fp8":
            scales = {"gate": 1 / 440, "up": 1 / 440, "down": self._largest_inner(floats) / 440}
        return with_weights(experts, lambda w, name, _: with_parts(w, input_scale=scales[name]))

    def _largest_inner(self, floats):
        x = as_float64(self.tokens(40))
        gates = [None] * self.experts if floats.gate is None else [x @ w.T for w in floats.gate]
        halves = zip(gates, (x @ weight.T for weight in floats.up), strict=True)
        return max(np.abs(mixtures.activate(floats, *each)).max() for each in halves)

    def within(self, tolerances):
        """For 95% of the elements, and for all."""
        return tolerances["int" if self.codes in ("int8", "int4") else self.codes or self.dtype]


def assert_close(actual, expected, most, everyone):
    expected = as_float64(expected)
    error = np.abs(as_float64(actual).reshape(expected.shape) - expected) / (1 + np.abs(expected))
    assert np.mean(error <= most) >= 0.95
    assert error.max() <= everyone


FORMATS = [{}, {"dtype": FP32}, {"dtype": BF16}, {"codes": "int8"}, {"codes": "int4"}]
LOOP_CASES = [
    *(Case(count, top_k) for count, top_k in [(1, 1), (4, 2), (42, 3), (1024, 3)]),
    Case(hidden=128),
    *(Case(**options) for options in FORMATS),
    *(Case(codes=codes, dtype=BF16) for codes in ("int8", "int4", "fp8")),
    *(Case(count, top_k, codes="fp8") for count, top_k in [(4, 1), (4, 2), (5, 2)]),
    *(Case(activation=name) for name in ("relu", "silu", "identity", *GATED)),
    *(Case(activation=name, **options) for name in GATED for options in FORMATS[1:4]),
    Case(activation="geglu", codes="fp8"),
    Case(activation="geglu", top_k=2),
    *(Case(bias=False, **options) for options in FORMATS if options != {"dtype": BF16}),
    *(
        Case(top_k=2, routing="renormalize", **options)
        for options in [*FORMATS[:3], {"bias": False}, {"codes": "fp8"}]
    ),
]
LARGE_CASES = [
    Case(80, 3, hidden=1280, activation="swiglu", routing="device_limited"),
    Case(80, 3, hidden=1280, activation="swiglu", routing="device_limited_renormalize"),
    Case(8, 2, hidden=2048, activation="swiglu", routing="renormalize", dtype=BF16),
]
LOOP_TOLERANCES = {
    FP32: (0.01, 0.01),
    FP16: (0.01, 0.05),
    BF16: (0.01, 0.05),
    "int": (0.05, 0.2),
    "fp8": (0.05, 0.2),
}


def check_against_the_loop(case, device):
    router, experts = case.router(), case.stored_experts()
    layer = Moe(experts, router, device=device)
    exact = experts if case.codes in ("int8", "int4") else case.float_experts(FP32)
    most, everyone = case.within(LOOP_TOLERANCES)
    for leading in [(1, 1), (10, 4)]:
        y, routes = layer.with_routes(case.tokens(*leading))
        assert (y.shape, y.dtype) == ((*leading, case.hidden_size), case.dtype)
        x, ids = case.tokens(np.prod(leading)), routes.ids.reshape(-1, case.top_k)

        wanted_ids, is_clear = mixtures.choose(x, router)
        assert is_clear.mean() > 0.9
        np.testing.assert_array_equal(ids[is_clear], wanted_ids[is_clear])
        expected = mixtures.mixture(x, exact, (ids, mixtures.weigh(x, router, ids)))
        assert_close(y, expected, most, 0.3 if case.hidden_size > 1024 else everyone)


@pytest.mark.parametrize("case", LOOP_CASES, ids=str)
def test_equals_a_loop(device, case):
    check_against_the_loop(case, device)


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_a_large_layer_equals_a_loop(device, case):
    """At their full width these have gigabytes of weights, so the host takes narrower ones."""
    inner = None if device == "cuda" else 96
    check_against_the_loop(dataclasses.replace(case, inner=inner), device)


def dense_mlp(x, experts, index, device, loras=None):
    """One expert, made of `Linear`s. `loras` has a run's length and its parts, for each run."""

    def project(name, values, dtype):
        weight, bias = getattr(experts, name)[index], getattr(experts, f"{name}_bias")
        if not isinstance(weight, narrowgauge.QuantizedWeight):
            weight = narrowgauge.quantize(weight, "none")
        layer = Linear(weight, None if bias is None else bias[index], device=device)
        if loras is None:
            return as_float64(layer(values, dtype))
        parts = ((rows, lora[name]) for rows, lora in loras)
        runs = [(rows, Adapter(layer, AdapterPart(p.a[index], p.b[index]))) for rows, p in parts]
        return as_float64(layer(values, adapters=runs))

    gate = None if experts.gate is None else project("gate", x, FP32)
    inner = mixtures.activate(experts, gate, project("up", x, FP32))
    return project("down", inner.astype(x.dtype), x.dtype)


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
@pytest.mark.parametrize("options", [*FORMATS, {"codes": "fp4"}], ids=str)
def test_one_expert_equals_a_dense_mlp(device, options, activation):
    case = Case(1, activation=activation, **options)
    experts = case.stored_experts()
    y = Moe(experts, case.router(), device=device)(case.tokens(5, 4))
    tolerances = {**LOOP_TOLERANCES, FP16: (0.01, 0.02), BF16: (0.01, 0.1), "fp4": (0.015, 0.06)}
    assert_close(y, dense_mlp(case.tokens(20), experts, 0, device), *case.within(tolerances))


def check_against_linears(case, device, most, everyone):
    router, experts, x = case.router(), case.stored_experts(), case.tokens(20)
    y, routes = Moe(experts, router, device=device).with_routes(case.tokens(5, 4))
    ids = routes.ids.reshape(20, case.top_k)
    expected = mixtures.combine(
        x,
        (ids, mixtures.weigh(x, router, ids)),
        case.experts,
        lambda rows, index: dense_mlp(rows, experts, index, device),
    )
    assert_close(y, expected, most, everyone)


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
@pytest.mark.parametrize("sizes", [(8, 2), (10, 3)], ids=str)
@pytest.mark.parametrize(
    ("options", "everyone"),
    [
        ({}, 0.01),
        ({"dtype": BF16}, 0.02),
        ({"codes": "fp8", "hidden": 64}, 0.07),
        ({"codes": "fp4"}, 0.05),
    ],
    ids=str,
)
def test_equals_a_composition_of_linears(device, options, everyone, sizes, activation):
    case = Case(*sizes, activation=activation, routing="renormalize", **options)
    check_against_linears(case, device, 0.05, everyone)


@pytest.mark.parametrize("case", [each for each in LOOP_CASES if each.codes is None], ids=str)
def test_unquantized_experts_equal_a_composition_of_linears(device, case):
    check_against_linears(case, device, *case.within(LOOP_TOLERANCES))


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
@pytest.mark.parametrize("rank", [32, 64])
@pytest.mark.parametrize("options", [FORMATS[0], *FORMATS[2:]], ids=str)
def test_one_expert_with_lora_equals_an_mlp_with_lora(device, options, rank, activation):
    case = Case(1, activation=activation, bias=False, **options)
    experts, hidden = case.stored_experts(), case.hidden_size
    shapes = {"up": (4 * hidden, hidden), "down": (hidden, 4 * hidden)}
    if experts.gate is not None:
        shapes["gate"] = shapes["up"]

    def lora(request):
        return {
            name: mixtures.random_lora((1, *shape), rank, seed=10 * request + at, dtype=case.dtype)
            for at, (name, shape) in enumerate(shapes.items())
        }

    loras = [(4, lora(request)) for request in range(4)]
    layer = Moe(experts, case.router(), device=device)
    runs = [(rows, MoeAdapter(layer, **parts)) for rows, parts in loras]
    expected = dense_mlp(case.tokens(16), experts, 0, device, loras)
    bound = case.within({FP16: 0.02, BF16: 0.1, "int": 0.2})
    assert_close(layer(case.tokens(4, 4), adapters=runs), expected, bound, bound)
