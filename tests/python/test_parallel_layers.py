"""Linear and Moe on real processes, against one process."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import narrowgauge
from narrowgauge import Quantization, QuantizedWeight, Scheme, weights
from narrowgauge.distributed import Parallel
from narrowgauge.moe import Experts, LowRank, Router, Routing
from splits import assert_all_match, layout, on_nccl

HIDDEN = 96

_INT8 = Scheme.named("w8a8-int8")
_NVFP4 = Scheme.named("nvfp4")
SCHEMES = {
    **{name: name for name in narrowgauge._core.Scheme.names()},
    "asymmetric": Scheme(_INT8.weights, Quantization("int8", zero_points="integer")),
    "int8-tensor": Scheme(_INT8.weights, Quantization("int8", block=(0, 0))),
    "offsets": Scheme(Quantization("int4", zero_points="offset"), _INT8.activations),
    "nvfp4-tensor": Scheme(
        _NVFP4.weights, dataclasses.replace(_NVFP4.activations, outer_block=(0, 0))
    ),
}
# A scheme, and what is added to a weight of it.
EXTRAS = {
    "act-order": ("w4a16", "groups"),
    "act-order-fp8": ("w4a8-fp8", "groups"),
    "multiplied": ("w8a8-int8", "input_multipliers"),
    "calibrated": ("w8a8-fp8-tensor", "input_scale"),
}
FORMATS = [*SCHEMES, *EXTRAS]


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def random_weight(random, name, n, k):
    values = normal(random, n, k) / np.float32(k**0.5)
    if name in SCHEMES:
        return narrowgauge.quantize(values, SCHEMES[name])
    scheme, extra = EXTRAS[name]
    weight = narrowgauge.quantize(values, scheme)
    choices = {
        "groups": random.permutation(np.arange(k, dtype=np.int32) // 128),
        "input_multipliers": random.uniform(0.5, 2, k).astype(np.float32),
        "input_scale": random.uniform(0.01, 0.02),
    }
    return QuantizedWeight(weight.scheme, **{**weight.parts(), extra: choices[extra]})


def own_columns(matrix, group):
    return np.split(matrix, group.ranks, axis=-1)[group.rank]


def linears(group, device="cpu", dtype=np.float32):
    results = {}
    for name in FORMATS:
        random = np.random.default_rng(0)
        weight, bias = random_weight(random, name, 70, 1024), normal(random, 70)
        # The ranks' columns differ in size, and so would their own scales.
        x = (normal(random, 2, 7, 1024) * np.linspace(0.1, 3, 1024)).astype(dtype)
        shard = weights.row_parallel_shard(weight, group.rank, group.ranks)
        layer = narrowgauge.Linear(shard, bias, device=device, input_ranks=group)
        whole = narrowgauge.Linear(weight, bias, device=device)
        results[name] = layer(own_columns(x, group)), whole(x)
        transposed = np.asfortranarray(own_columns(x[0], group))
        results[f"{name}, transposed"] = layer(transposed), whole(x[0])
        assert layer(own_columns(x[:0], group)).shape == (0, 7, 70)
    return results


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_linear_with_split_inputs_matches_one_process(ranks, count):
    assert_all_match(ranks.run(count, linears))


def cancelling(group):
    """The ranks' terms are 257 and -256, of which bfloat16 holds only the second."""
    weight = narrowgauge.quantize(np.ones((1, 2), np.float32), "none")
    x = np.array([[256, 1], [-256, 0]], ml_dtypes.bfloat16)[group.rank]
    return float(narrowgauge.Linear(weight, np.float32([0.5]), input_ranks=group)(x)[0])


def test_terms_are_rounded_only_after_their_sum_and_the_bias_counts_once(ranks):
    assert ranks.run(2, cancelling) == [1.5, 1.5]


def adapted_linear(group):
    random = np.random.default_rng(0)
    weight = random_weight(random, "w8a8-int8", 70, 256)
    a, b, x = normal(random, 4, 256), normal(random, 70, 4), normal(random, 5, 256)

    def run(layer, a, x):
        adapter = narrowgauge.Adapter(layer, narrowgauge.AdapterPart(a, b, scale=0.1))
        return layer(x, adapters=[(2, None), (3, adapter)])

    shard = weights.row_parallel_shard(weight, group.rank, group.ranks)
    layer = narrowgauge.Linear(shard, input_ranks=group)
    split = run(layer, own_columns(a, group), own_columns(x, group))
    return {"lora": (split, run(narrowgauge.Linear(weight), a, x))}


def test_lora_follows_the_split_of_its_layer(ranks):
    assert_all_match(ranks.run(2, adapted_linear))


def linear_refusals(group):
    weight = narrowgauge.quantize(np.ones((8, 32), np.float32), "w8a8-int8")
    layer, x = narrowgauge.Linear(weight, input_ranks=group), np.ones((1, 32), np.float32)
    assert layer.input_quantizer is None
    with pytest.raises(narrowgauge.InvalidArgument, match="with input ranks y must be"):
        layer(x, "int32")
    with pytest.raises(narrowgauge.InvalidArgument, match="with input ranks x must be"):
        layer(narrowgauge.ops.quantize(x, narrowgauge.Linear(weight).input_quantizer))
    ones = np.ones(8, np.float32)
    with pytest.raises(narrowgauge.InvalidArgument, match="DoRA needs whole rows"):
        narrowgauge.Adapter(layer, narrowgauge.AdapterPart(x, ones[:, None], magnitudes=ones))


def test_a_split_linear_refuses_what_needs_whole_rows(ranks):
    ranks.run(2, linear_refusals)


def random_experts(random, names, inner, gated=True):
    def stack(n, k):
        return [random_weight(random, name, n, k) for name in names]

    count = len(names)
    return Experts(
        gate=stack(inner, HIDDEN) if gated else None,
        up=stack(inner, HIDDEN),
        down=stack(HIDDEN, inner),
        up_bias=normal(random, count, inner),
        down_bias=normal(random, count, HIDDEN),
    )


def mixtures(group, kind, device="cpu", dtype=np.float32):
    """Seven experts of five groups each, so that no split is even."""
    parallel, results = layout(group, kind), {}
    cases = {name: [name] * 7 for name in FORMATS if kind == "expert" or name != "act-order-fp8"}
    if kind not in ("tensor", "expert"):
        cases = {name: cases[name] for name in ("none", "w8a8-int8", "act-order")}
    cases["mixed"] = ["w4a16", "w8a8-int8", "none", "mxfp4", "w8a8-fp8", "none", "nvfp4"]
    for name, names in cases.items():
        random = np.random.default_rng(0)
        parts = {
            "experts": random_experts(random, names, 640, gated=name != "w8a16"),
            "router": Router(normal(random, 7, HIDDEN) / 10, Routing(top_k=3)),
            "shared": random_experts(random, names[:1], 500),
            "shared_gate": normal(random, HIDDEN) / 10,
            "device": device,
        }
        layer, whole = narrowgauge.Moe(**parts, parallel=parallel), narrowgauge.Moe(**parts)
        assert layer.experts == 7
        x = normal(random, 11, HIDDEN).astype(dtype)
        results[name] = layer(x), whole(x)
        routes = random.integers(-1, 9, (11, 2), np.int32), normal(random, 11, 2)
        results[f"{name}, given routes"] = layer(x, routes=routes), whole(x, routes=routes)
    return results


@pytest.mark.parametrize(
    ("count", "kind"),
    [
        (2, "tensor"),
        (4, "tensor"),
        (2, "expert"),
        (4, "expert"),
        (2, "tensor+expert"),
        (4, "tensor/expert"),
    ],
)
def test_a_split_mixture_matches_one_process(ranks, count, kind):
    assert_all_match(ranks.run(count, mixtures, kind))


def mixture_refusals(group):
    random = np.random.default_rng(0)

    def refuses(experts, kind, message):
        with pytest.raises(narrowgauge.InvalidArgument, match=message):
            narrowgauge.Moe(experts, parallel=layout(group, kind))

    three = random_experts(random, ["w4a16"] * 3, 256)
    refuses(three, "expert", "experts: cannot split 3 among 4 ranks")
    refuses(three, "tensor", "cannot split 256 in whole groups of 128 among 4 ranks")
    refuses(random_experts(random, ["act-order-fp8"], 512), "tensor", "that have act-order too")

    four = random_experts(random, ["none"] * 4, 64)
    wider = dataclasses.replace(four, down=[*four.down[:3], normal(random, HIDDEN, 128)])
    for kind in ("tensor", "expert"):
        refuses(wider, kind, r"down of expert 3 must have the shape \[96, 64\], got \[96, 128\]")

    layer = narrowgauge.Moe(four, parallel=Parallel(expert=group))
    lora = LowRank(normal(random, 4, 2, HIDDEN), normal(random, 4, 64, 2))
    with pytest.raises(narrowgauge.InvalidArgument, match="split among ranks takes no adapter"):
        narrowgauge.MoeAdapter(layer, up=lora)


def test_every_rank_refuses_a_mixture_that_cannot_be_split(ranks):
    ranks.run(4, mixture_refusals)


# A GPU may round each weight to the input's type, and an expert's row is rounded on each rank.
HALF = 4 * float(np.finfo(np.float16).eps)


@pytest.mark.gpu
def test_two_ranks_on_one_card_match_one_and_so_does_one_on_nccl(ranks):
    assert_all_match(ranks.run(2, linears, "cuda", np.float16), HALF)
    assert_all_match(ranks.run(1, on_nccl, linears, "cuda", np.float16), HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["tensor", "expert"])
def test_a_split_mixture_on_a_gpu(ranks, kind):
    # Another order of the first product's sums may tip a 4-bit code of the second's input.
    def without_coarse_codes(results):
        coarse = ("mxfp4", "nvfp4", "mixed")
        return [
            {name: pair for name, pair in result.items() if not name.startswith(coarse)}
            for result in results
        ]

    for results in (
        ranks.run(2, mixtures, kind, "cuda", np.float16),
        ranks.run(1, on_nccl, mixtures, kind, "cuda", np.float16),
    ):
        assert_all_match(results, 0.1)
        assert_all_match(without_coarse_codes(results), 0.02)
