"""Saving, loading and copying the layers of `narrowgauge.torch`."""

import copy
import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import mixtures
import torch_layers as layers
from narrowgauge.moe import ClampedGate
from narrowgauge.torch import Linear, Moe
from oracles import SCHEMES, normal
from torch_layers import K, N, assert_same_weight, on_each_device, randn

STORED = Path(__file__).parent / "data" / "torch_state_v1.safetensors"


def model(scheme="w4a16", device="cpu", seed=0):
    return torch.nn.Sequential(
        layers.moe(scheme, device, seed=seed), layers.linear(scheme, device, seed=seed)
    )


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@on_each_device
@pytest.mark.parametrize("scheme", SCHEMES)
def test_state_dict_round_trips_through_both_containers(scheme, device):
    source, x = model(scheme, device), randn(5, K, device=device)
    state = source.state_dict()
    for carried in (
        safetensors.torch.load(safetensors.torch.save(state)),
        through_torch_save(state, weights_only=True),
    ):
        target = model("w8a16", device, seed=7)
        target.load_state_dict(carried)
        assert torch.equal(target(x), source(x))
        assert_same_weight(target[1].quantized_weight(), layers.weight(scheme))
        torch.testing.assert_close(target.state_dict(), state, rtol=0, atol=0)


def test_every_optional_part_of_a_weight_is_stored():
    groups = np.random.default_rng(0).permutation(np.arange(255, dtype=np.int32) // 128)
    weights = [
        mixtures.with_parts(
            layers.weight(columns=255), groups=groups, input_multipliers=normal(255)
        ),
        mixtures.with_parts(layers.weight("w8a8-int8", columns=255), input_scale=0.1),
    ]
    for weight in weights:
        target = Linear(layers.weight("none", columns=255))
        target.load_state_dict(Linear(weight).state_dict())
        assert_same_weight(target.quantized_weight(), weight)


@on_each_device
@pytest.mark.parametrize("math", ["exact", "fast"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_come_back_exactly(scheme, math, device):
    given = layers.experts(scheme, clamped_gate=ClampedGate(5.0))
    found = copy.deepcopy(Moe(given, device=device, math=math)).experts()
    assert found.clamped_gate == given.clamped_gate
    for name in ("gate", "up", "down"):
        for actual, expected in zip(getattr(found, name), getattr(given, name), strict=True):
            assert_same_weight(actual, expected)
        np.testing.assert_array_equal(*(getattr(each, f"{name}_bias") for each in (found, given)))


def test_a_mixture_shares_no_memory_with_what_it_is_built_from():
    experts = mixtures.random_experts(3, K, 32, gated=False, activation="relu")
    router = dataclasses.replace(mixtures.random_router(3, K, 2), selection_bias=normal(3))
    layer, x = Moe(experts, router), randn(5, K)
    for array in (experts.up, experts.up_bias, router.weight, router.selection_bias):
        array.fill(0)
    layer.experts().down_bias.zero_()
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


@on_each_device
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: through_torch_save(value, weights_only=False)]
)
def test_a_copy_is_a_layer_of_its_own(duplicate, device):
    source, x = model(device=device).half().eval(), randn(5, K, device=device)
    expected, copied = source(x), duplicate(source)
    source.load_state_dict(model(seed=7).state_dict())
    assert torch.equal(copied(x), expected)
    assert torch.equal(torch.ops.narrowgauge.moe(x, copied[0].handle), copied[0](x))
    assert (copied[1].training, copied[1].weight.dtype) == (False, torch.float16)


def with_header(state, **changes):
    header = {**json.loads(bytes(state["format"])), **changes}
    return {**state, "format": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: with_header(state, version=2), "version 2 of the format"),
        (lambda state: with_header(state, weights={}), "damaged.*weight"),
        (lambda state: {**state, "format": state["format"][:-9]}, "damaged.*JSON"),
        (lambda state: {**state, "weight.scales": state["weight.scales"][1:]}, "weight: .*scales"),
        (lambda state: {k: v for k, v in state.items() if k != "bias"}, "lacks bias"),
        (lambda _: layers.linear(rows=N + 1).state_dict(), "out_features=73.*out_features=72"),
        (lambda _: Linear(layers.weight()).state_dict(), "bias=False.*bias=True"),
        (lambda _: layers.moe().state_dict(), "is a Moe, not a Linear"),
        (lambda _: torch.nn.Linear(K, N).state_dict(), r'(?s)Missing.*"format".*Unexpected'),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(damage, message):
    layer, x = layers.linear(), randn(3, K)
    expected = layer(x)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(damage(layers.linear(seed=7).state_dict()))
    assert torch.equal(layer(x), expected)


def test_version_1_of_the_format_still_opens():
    """The file also holds an input, and what the float64 formula makes of it. Never rewrite it."""
    stored = safetensors.torch.load_file(STORED)
    x, expected = stored.pop("x"), stored.pop("y")
    experts, shared = (mixtures.random_experts(count, 32, 32) for count in (2, 1))
    target = torch.nn.Sequential(
        Linear(layers.weight(rows=32, columns=32)),
        Moe(experts, mixtures.random_router(2, 32, 1), shared=shared),
        Linear(layers.weight(rows=4, columns=32), normal(4)),
    )
    target.load_state_dict(stored)
    torch.testing.assert_close(target(x), expected)
    torch.testing.assert_close(dict(target.state_dict()), stored, rtol=0, atol=0)
