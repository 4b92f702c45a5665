"""`Moe` in every scheme, with the caller's routes, with LoRA, and with mistakes."""

import dataclasses

import numpy as np
import pytest
import torch

import mixtures
import narrowgauge
from mixtures import (
    mixture,
    quantized,
    random_experts,
    random_lora,
    random_router,
    tolerance,
    with_parts,
    with_weights,
)
from narrowgauge import Moe, MoeAdapter, Quantization, Scheme
from narrowgauge._bench import torch_moe
from narrowgauge.moe import ClampedGate, LowRank, Router, Routing
from oracles import SCHEMES, as_float64, normal, relative_error

E, K, H, F, TOKENS = 6, 2, 160, 136, 37
X = normal(TOKENS, H, seed=1)
EXPERTS, ROUTER = random_experts(E, H, F), random_router(E, H, K)
ASYMMETRIC = Scheme(Quantization("int8"), Quantization("int8", zero_points="integer"))


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def check(experts, device, scheme="none", dtype="float32"):
    """On one token and on many, which a back end may treat differently."""
    layer = Moe(experts, random_router(E, H, K, dtype), device=device)
    x = X.astype(dtype)
    results = [layer.with_routes(x[:1]), layer.with_routes(x[1:])]
    expected = [mixture(x[:1], experts, results[0][1]), mixture(x[1:], experts, results[1][1])]
    actual = np.concatenate([y for y, _ in results])
    assert relative_error(actual, np.concatenate(expected)) < tolerance(device, dtype, scheme)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_equals_a_loop_that_quantizes_alike(device, scheme, dtype):
    check(quantized(random_experts(E, H, F, dtype=dtype), scheme), device, scheme, dtype)


def shuffled_groups(weight, seed, *, even=True):
    columns = weight.shape[1]
    groups = np.random.default_rng(seed).permutation(columns) // 32
    if not even:
        groups[groups == 1] = np.arange(32) % 2
    return with_parts(weight, groups=groups.astype(np.int32))


def multiplied(weight, seed):
    factors = np.random.default_rng(seed).uniform(0.5, 2, weight.shape[1])
    return with_parts(weight, input_multipliers=factors.astype(np.float32))


def calibrated(weight, seed, **parts):
    """The smaller scales saturate, so no expert's would do for another."""
    reach = {"int8": 127, "float8_e4m3fn": 448, "float4_e2m1fn": 2688}
    scale = (0.7 + seed) / reach[weight.scheme.activations.element]
    return with_parts(weight, input_scale=scale, **parts)


GROUPED = narrowgauge.quantize(X, "w4a16", group_size=32).scheme
PROLOGUES = {
    "act-order": (GROUPED, shuffled_groups),
    "multipliers": (GROUPED, multiplied),
    "both": (GROUPED, lambda weight, seed: multiplied(shuffled_groups(weight, seed), seed)),
    "static-fp8": ("w8a8-fp8-tensor", calibrated),
    "static-int8": ("w8a8-int8", calibrated),
    "static-nvfp4": ("nvfp4", calibrated),
    "static-awq": ("w4a8-fp8", lambda weight, seed: calibrated(multiplied(weight, seed), seed)),
    "zero-points": (ASYMMETRIC, lambda w, seed: calibrated(w, seed, input_zero_point=3 * seed)),
}
SEEDS = {
    "shared": lambda name, index: 3,
    "by-expert": lambda name, index: index,
    "by-product": lambda name, index: index + (name == "gate"),
}


@pytest.mark.parametrize("spread", SEEDS)
@pytest.mark.parametrize("kind", PROLOGUES)
def test_each_product_keeps_its_own_prologue(device, kind, spread):
    (scheme, change), seed = PROLOGUES[kind], SEEDS[spread]
    experts = quantized(EXPERTS, scheme)
    check(with_weights(experts, lambda weight, *at: change(weight, seed(*at))), device, scheme)


def test_tokens_may_have_zero_points(device):
    check(quantized(EXPERTS, ASYMMETRIC), device, ASYMMETRIC)


@pytest.mark.parametrize(
    ("scheme", "change"),
    [
        (GROUPED, lambda weight: shuffled_groups(weight, 1)),
        (GROUPED, lambda weight: shuffled_groups(weight, 1, even=False)),
        (GROUPED, lambda weight: multiplied(weight, 1)),
        (GROUPED, lambda weight: weight.dequantize()),
        ("w8a8-fp8", lambda weight: calibrated(weight, 1)),
    ],
    ids=["act-order", "uneven-groups", "multipliers", "floats", "static"],
)
@pytest.mark.parametrize("odd_one", [0, E - 2])
def test_one_expert_may_differ_from_the_rest(device, scheme, change, odd_one):
    experts = quantized(EXPERTS, scheme)
    mixed = with_weights(experts, lambda w, _, index: change(w) if index == odd_one else w)
    check(mixed, device, scheme)


def test_only_one_half_may_have_a_bias(device):
    check(dataclasses.replace(EXPERTS, gate_bias=None), device)
    check(dataclasses.replace(EXPERTS, up_bias=None, down_bias=None), device)


@pytest.mark.parametrize("gated", [False, True])
def test_odd_sizes_and_unaligned_rows(device, gated):
    experts = random_experts(3, 13, 7, gated=gated, dtype="float16", activation="gelu_tanh")
    x = normal(9, 13).astype(np.float16)
    y, routes = Moe(experts, random_router(3, 13, 2), device=device).with_routes(x)
    assert relative_error(y, mixture(x, experts, routes)) < tolerance(device, "float16")


def test_the_router_is_never_rounded(device):
    """In bfloat16 the two rows would tie, and the first would win."""
    weight = np.ones((2, H), np.float32) * np.float32([[1], [1 + 2**-12]]) / H
    experts = random_experts(2, H, F, dtype="bfloat16")
    layer = Moe(experts, Router(weight, Routing(1)), device=device)
    for tokens in (1, 40):
        assert (layer.with_routes(np.ones((tokens, H), "bfloat16"))[1].ids == 1).all()


def test_a_quantized_router_is_decoded(device):
    codes = multiplied(narrowgauge.quantize(ROUTER.weight, "w8a8-int8"), 1)
    values = codes.dequantize() * codes.parts()["input_multipliers"]
    results = (Moe(EXPERTS, Router(w, ROUTER.routing), device=device)(X) for w in (codes, values))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("top_k", [1, 2])
def test_device_limited_renormalize_scales_only_a_single_weight(top_k):
    sizes = {"groups": 3, "kept_groups": 2, "factor": 16}
    routing = Routing.named("device_limited_renormalize", top_k, **sizes)
    ids, weights = Moe(EXPERTS, Router(ROUTER.weight, routing)).with_routes(X)[1]
    chosen = np.take_along_axis(mixtures.scores(X, ROUTER), ids, axis=-1)
    expected = 16 * chosen if top_k == 1 else chosen / chosen.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


def random_routes(ids):
    ids = np.broadcast_to(ids, (TOKENS, 3))
    return ids, normal(*ids.shape, seed=2)


@pytest.mark.parametrize("scheme", ["none", "w8a8-int8"])
@pytest.mark.parametrize(
    "ids",
    [
        np.random.default_rng(0).integers(-1, E + 1, (TOKENS, 3)),
        np.random.default_rng(0).choice([1, 4], (TOKENS, 3)),
        [E - 1, E - 1, E - 1],
        [2**32, 0, -(2**32)],
    ],
    ids=["some-skipped", "empty-experts", "one-expert", "beyond-32-bits"],
)
def test_the_callers_routes(device, ids, scheme):
    experts, routes = (
        quantized(random_experts(E, H, F, dtype="float16"), scheme),
        random_routes(ids),
    )
    x = X.astype(np.float16)
    y = Moe(experts, device=device)(x, routes=routes)
    assert relative_error(y, mixture(x, experts, routes)) < tolerance(device, "float16", scheme)


def test_skipped_slots_leave_only_the_shared_expert(device):
    shared, gate = random_experts(1, H, 50, seed=30), normal(H, seed=3) / H**0.5
    routes = np.full((TOKENS, 2), -1), np.full((TOKENS, 2), np.nan)
    assert not Moe(EXPERTS, device=device)(X, routes=routes).any()

    expected = mixtures.sigmoid(X @ gate)[:, None] * mixtures.expert(X, shared, 0)
    for router in (None, ROUTER):
        layer = Moe(EXPERTS, router, shared=shared, shared_gate=gate, device=device)
        assert relative_error(layer(X, routes=routes), expected) < tolerance(device)


def test_its_own_routes_give_the_same_bits(device):
    layer = Moe(EXPERTS, ROUTER, device=device)
    y, routes = layer.with_routes(X)
    np.testing.assert_array_equal(layer(X, routes=routes), y)
    np.testing.assert_array_equal(layer(X), y)


@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (2, 1, 3)])
def test_any_leading_shape(device, leading):
    layer, tokens = Moe(EXPERTS, ROUTER, device=device), X[: np.prod(leading, dtype=int)]
    y, routes = layer.with_routes(torch.from_numpy(tokens.reshape(*leading, H)))
    assert (y.shape, routes.ids.shape) == ((*leading, H), (*leading, K))
    np.testing.assert_array_equal(y.reshape(-1, H), layer(tokens))
    assert torch.equal(layer(torch.from_numpy(tokens.reshape(y.shape)), routes=routes), y)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("scheme", ["none", "w8a8-fp8-tensor", "nvfp4"])
def test_a_token_that_is_not_finite_changes_no_other(device, scheme, poison):
    experts = quantized(random_experts(E, H, F, dtype="bfloat16"), scheme)
    shared = quantized(random_experts(1, H, F, dtype="bfloat16", seed=30), scheme)
    layer = Moe(experts, random_router(E, H, K, "bfloat16"), shared=shared, device=device)
    for tokens in (3, TOKENS):
        x = X[:tokens].astype("bfloat16")
        clean = as_float64(layer(x))
        x[1] = poison
        y, routes = layer.with_routes(x)
        np.testing.assert_array_equal(np.delete(as_float64(y), 1, 0), np.delete(clean, 1, 0))
        assert not np.isfinite(as_float64(y[1])).any()
        assert len(set(routes.ids[1]) & set(range(E))) == K


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scheme", ["none", "w4a16", "w8a8-fp8"])
def test_the_routes_of_other_tokens_change_no_bit(device, scheme, dtype):
    """The first token has its expert to itself, and then shares it with ever more."""
    layer = Moe(quantized(random_experts(E, H, F, dtype=dtype), scheme), device=device)
    for tokens in (4, 12, 70):
        x, weights = normal(tokens, H).astype(dtype), np.ones((tokens, 1))
        routes = [(np.arange(tokens)[:, None] >= sharing) * 1 for sharing in (1, 3, 9, tokens)]
        assert len({layer(x, routes=(ids, weights))[0].tobytes() for ids in routes}) == 1


@pytest.mark.parametrize("scheme", ["none", "w4a16", "w8a8-fp8"])
def test_repeats_give_the_same_bits(device, scheme):
    experts = quantized(random_experts(E, H, F, dtype="bfloat16"), scheme)
    layer = Moe(experts, random_router(E, H, K, "bfloat16"), device=device)
    for tokens in (1, TOKENS):
        x = X[:tokens].astype("bfloat16")
        assert len({layer(x).tobytes() for _ in range(4)}) == 1


def test_results_do_not_depend_on_the_threads():
    results = (Moe(EXPERTS, ROUTER, threads=threads)(X) for threads in (1, 3))
    np.testing.assert_array_equal(*results)


def requests(gated, dtype="float32"):
    """Each one's tokens, and its LoRA. The ranks differ, and one exceeds H."""
    shapes = {"gate": (E, F, H), "up": (E, F, H), "down": (E, H, F), "router": (E, H)}

    def lora(seed, **ranks):
        return {
            name: random_lora(shapes[name], rank, seed=seed + at, dtype=dtype, scale=0.5)
            for at, (name, rank) in enumerate(ranks.items())
            if gated or name != "gate"
        }

    first = lora(0, gate=4, up=7, down=3, router=2)
    return [
        (5, first),
        (3, first),
        (6, {}),
        (1, lora(10, gate=H + 8, up=0, down=16)),
        (0, lora(20, up=2)),
        (13, lora(30, down=5)),
        (9, first),
    ]


def adapter_runs(layer, loras):
    adapters = {id(lora): MoeAdapter(layer, **lora) for _, lora in loras if lora}
    return [(tokens, adapters.get(id(lora))) for tokens, lora in loras]


def check_adapted(experts, device, scheme="none", dtype="float32"):
    router, loras = random_router(E, H, K, dtype), requests(experts.gate is not None, dtype)
    layer, x = Moe(experts, router, device=device), X.astype(dtype)
    y, (ids, weights) = layer.with_routes(x, adapters=adapter_runs(layer, loras))
    expected, first = [], 0
    for count, lora in loras:
        own, first = slice(first, first + count), first + count
        expected.append(mixture(x[own], experts, (ids[own], weights[own]), lora))
        merged = as_float64(router.weight)
        if part := lora.get("router"):
            merged = merged + part.scale * as_float64(part.b) @ as_float64(part.a)
        wanted = mixtures.weigh(x[own], Router(merged, router.routing), ids[own])
        np.testing.assert_allclose(weights[own], wanted, atol=tolerance(device, dtype))
    assert relative_error(y, np.concatenate(expected)) < tolerance(device, dtype, scheme)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("none", "float32"), ("none", "bfloat16"), ("w4a16", "float16"), ("w8a8-int8", "float32")],
)
def test_each_request_has_its_own_lora(device, scheme, dtype, gated):
    experts = quantized(random_experts(E, H, F, gated=gated, dtype=dtype), scheme)
    check_adapted(experts, device, scheme, dtype)


def test_lora_under_a_clamped_gate(device):
    check_adapted(dataclasses.replace(EXPERTS, clamped_gate=ClampedGate(1, 1.5)), device)


def test_lora_sees_the_input_before_a_weight_multiplies_it(device):
    seed = SEEDS["by-product"]
    experts = with_weights(quantized(EXPERTS, GROUPED), lambda w, *at: multiplied(w, seed(*at)))
    check_adapted(experts, device)


def test_lora_equals_merged_weights(device):
    lora = requests(gated=True)[0][1]

    def merge(weight, name, index=slice(None)):
        return weight + lora[name].scale * lora[name].b[index] @ lora[name].a[index]

    merged_router = Router(merge(ROUTER.weight, "router"), ROUTER.routing)
    expected = Moe(with_weights(EXPERTS, merge), merged_router, device=device)(X)
    layer = Moe(EXPERTS, ROUTER, device=device)
    assert relative_error(layer(X, adapters=MoeAdapter(layer, **lora)), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, TOKENS])
@pytest.mark.parametrize("source", ["router", "caller", "adapter"])
def test_a_graph_is_replayed_with_other_routes(source, tokens):
    experts = quantized(random_experts(E, H, F, dtype="bfloat16"), "w4a16")
    layer = Moe(experts, random_router(E, H, K, "bfloat16"), device="cuda")
    x = torch.zeros(tokens, H, dtype=torch.bfloat16, device="cuda")
    ids = torch.zeros(tokens, 3, dtype=torch.int64, device="cuda")
    options, stream, graph = {}, torch.cuda.Stream(), torch.cuda.CUDAGraph()
    if source == "caller":
        options["routes"] = (ids, torch.ones(tokens, 3, device="cuda"))
    if source == "adapter":
        options["adapters"] = MoeAdapter(layer, **requests(True, "bfloat16")[0][1])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer.prepare(tokens, x.dtype, given_slots=3 if source == "caller" else None)
        if source == "adapter":
            options["adapters"].prepare(tokens, x.dtype)
    with torch.cuda.graph(graph, stream=stream):
        y = layer(x, **options)

    for seed in range(3):
        x.copy_(torch.from_numpy(normal(tokens, H, seed=seed)))
        ids.copy_(torch.from_numpy(np.random.default_rng(seed).integers(-1, E, (tokens, 3))))
        graph.replay()
        assert torch.equal(y, layer(x, **options))


def test_the_benchmarks_peer_does_the_same_work():
    plain = dataclasses.replace(EXPERTS, gate_bias=None, up_bias=None, down_bias=None)
    weights = (ROUTER.weight, np.concatenate([plain.gate, plain.up], axis=1), plain.down)
    theirs = torch_moe.mixture(*map(torch.from_numpy, (X, *weights)), K)
    assert relative_error(Moe(plain, ROUTER)(X), theirs) < 1e-5


def test_explain_names_both_kernels():
    layer = Moe(EXPERTS, ROUTER, device="reference")
    up, down = layer.explain(3, "float32")
    assert up.kernel.startswith("reference")
    assert down.kernel.startswith("reference")
    assert repr(layer) == "Moe(experts=6, top_k=2, hidden_size=160, device='reference')"


def routed(top_k=K, **settings):
    return Moe(EXPERTS, Router(ROUTER.weight, Routing(top_k, **settings)))


def built(**changes):
    return Moe(dataclasses.replace(EXPERTS, **changes), ROUTER)


LORA = random_lora((E, F, H), 2, seed=0)
ROUTES = random_routes([0, 1, 2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: routed(0), "top_k must be 1 to the 6 experts, got 0"),
        (lambda: routed(7), "top_k must be 1 to the 6 experts, got 7"),
        (lambda: routed(groups=4), "groups must divide the 6 experts, got 4"),
        (lambda: routed(groups=0), "groups must divide the 6 experts, got 0"),
        (lambda: routed(groups=2, kept_groups=3), "kept_groups must be 1 to the 2 groups, got 3"),
        (lambda: routed(3, groups=3), "top_k must not exceed the 2 experts of the kept groups"),
        (lambda: routed(1, groups=6, group_rank="best_two"), "best_two needs two experts"),
        (lambda: routed(3, score="sparse_mixer"), "sparse mixer needs a top_k of 2, got 3"),
        (lambda: routed(factor=np.inf), "factor must be finite"),
        (lambda: routed(score="tanh"), "score must be one of softmax, sigmoid"),
        (lambda: Routing.named("mixtral", 2), "unknown name 'mixtral'; choose from none"),
        (lambda: Moe(EXPERTS, Router(X, Routing(1))), r"weight must have the shape \[6, 160\]"),
        (lambda: Moe(EXPERTS, dataclasses.replace(ROUTER, bias=X[0])), r"bias .* shape \[6\]"),
        (lambda: Moe(random_experts(1025, 2, 2)), "1 to 1024 experts, got 1025"),
        (lambda: Moe(EXPERTS, shared=EXPERTS), "shared must be one expert, got 6"),
        (lambda: Moe(EXPERTS, shared=random_experts(1, 8, 8)), "take the 160 features"),
        (lambda: Moe(EXPERTS, shared_gate=X[0]), "shared gate needs a shared expert"),
        (lambda: Moe(EXPERTS, shared_gate=X[0] * np.inf), "shared gate must be finite"),
        (lambda: built(up=EXPERTS.up[0]), r"up must be an array \[E, N, K\]"),
        (lambda: built(down=EXPERTS.down[:5]), "down needs a weight for each of the 6 experts"),
        (lambda: built(down=EXPERTS.up), r"down of expert 0 must have the shape \[160, 136\]"),
        (lambda: built(up=[*EXPERTS.up[:5], X]), r"up of expert 5 must have the shape \[136, 160"),
        (lambda: built(up=EXPERTS.up * np.nan), "up of expert 0: .*finite"),
        (lambda: built(up_bias=EXPERTS.down_bias), r"up of expert 0: the bias .* \[136\]"),
        (lambda: built(gate=None), "gate's bias needs a gate"),
        (lambda: built(activation="gelu", clamped_gate=ClampedGate()), "activation is silu"),
        (lambda: built(clamped_gate=ClampedGate(-1)), "positive limit"),
        (lambda: routed()(X[:, 1:]), r"x must have the shape \[..., 160\]"),
        (lambda: Moe(EXPERTS)(X), "without a router must be given its routes"),
        (lambda: Moe(EXPERTS).with_routes(X), "chooses no routes"),
        (lambda: routed()(X[1:], routes=ROUTES), r"ids must be int32 \[36, 3\]"),
        (lambda: routed()(X, routes=(ROUTES[0], X)), r"weights must be float32 \[37, 3\]"),
        (lambda: routed()(X, routes=ROUTES[::-1]), "ids must be signed integers"),
        (lambda: routed()(X, routes=(ROUTES[0], ROUTES[1] * 1j)), "weights must be real"),
        (lambda: routed()(X, routes=[each[:, 0] for each in ROUTES]), r"the slots, got \[37\]"),
        (lambda: routed().prepare(1, "float32", given_slots=0), "1 to 1024 slots, got 0"),
        (lambda: routed().prepare(-1, "float32"), "got -1"),
        (lambda: MoeAdapter(routed()), "at least one part"),
        (lambda: MoeAdapter(routed(), down=LORA), r"down: .* \[6, 2, 136\] and \[6, 160, 2\]"),
        (lambda: MoeAdapter(routed(), up=LowRank(X, X)), r"up: .* got \[37, 160\]"),
        (lambda: MoeAdapter(routed(), up=LowRank(LORA.a[0], LORA.b[0])), "up: for a rank of 2"),
        (lambda: MoeAdapter(routed(), up=LowRank(LORA.a, LORA.b * np.inf)), "up: b must be finite"),
        (lambda: MoeAdapter(routed(), up=LowRank(LORA.a, LORA.b, scale=np.nan)), "up: the scale"),
        (lambda: MoeAdapter(Moe(EXPERTS), router=LORA), "router: the layer has none"),
        (lambda: MoeAdapter(built(gate=None, gate_bias=None), gate=LORA), "experts have none"),
        (lambda: routed()(X, adapters=MoeAdapter(routed(), up=LORA)), "for another layer"),
        (lambda: routed()(X, adapters=[(5, None)]), "cover the 37 rows of x, got 5"),
        (lambda: routed()(X, adapters=[LORA]), "adapters must be a MoeAdapter"),
    ],
)
def test_a_mistake_is_refused_by_name(mistake, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        mistake()
