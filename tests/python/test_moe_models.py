"""`Moe` against the blocks of transformers' own models, one for each router."""

import dataclasses
import importlib

import numpy as np
import pytest
import torch
import transformers

from narrowgauge import Moe
from narrowgauge.moe import ClampedGate, Experts, Router, Routing
from oracles import normal, relative_error

E, H, F = 16, 40, 24
X = normal(2, 19, H, seed=1)
GROUPS = {"groups": 4, "kept_groups": 2, "factor": 2.5}


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def random_block(family, name, **settings):
    """Several of the parameters would start at zero."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, hidden_size=H, **heads, **settings)
    config._experts_implementation = "eager"
    block = getattr(module, name)(config).eval().requires_grad_(False)
    for seed, tensor in enumerate(block.state_dict().values(), 2):
        tensor.copy_(torch.from_numpy(normal(*tensor.shape, seed=seed)) / 4)
    return block


def routed(block):
    gate, up = block.experts.gate_up_proj.chunk(2, dim=1)
    return Experts(gate=gate, up=up, down=block.experts.down_proj)


def shared(mlp):
    return Experts(
        gate=[mlp.gate_proj.weight], up=[mlp.up_proj.weight], down=[mlp.down_proj.weight]
    )


def assert_same(layer, block):
    expected = block(torch.from_numpy(X))
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert relative_error(layer(X), expected) < 1e-5


def test_mixtral(device):
    settings = {"num_local_experts": E, "num_experts_per_tok": 2, "intermediate_size": F}
    block = random_block("mixtral", "MixtralSparseMoeBlock", **settings)
    router = Router(block.gate.weight, Routing.named("renormalize", 2))
    assert_same(Moe(routed(block), router, device=device), block)


QWEN = {"num_experts": E, "num_experts_per_tok": 4, "moe_intermediate_size": F}


def test_qwen2_with_its_gated_shared_expert(device):
    settings = {**QWEN, "shared_expert_intermediate_size": 56, "norm_topk_prob": False}
    block = random_block("qwen2_moe", "Qwen2MoeSparseMoeBlock", **settings)
    layer = Moe(
        routed(block),
        Router(block.gate.weight, Routing.named("none", 4)),
        shared=shared(block.shared_expert),
        shared_gate=block.shared_expert_gate.weight[0],
        device=device,
    )
    assert_same(layer, block)


def test_qwen3(device):
    block = random_block("qwen3_moe", "Qwen3MoeSparseMoeBlock", **QWEN, norm_topk_prob=True)
    router = Router(block.gate.weight, Routing.named("renormalize", 4))
    assert_same(Moe(routed(block), router, device=device), block)


DEEPSEEK = {
    "n_routed_experts": E,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": F,
    "n_shared_experts": 2,
    "n_group": GROUPS["groups"],
    "topk_group": GROUPS["kept_groups"],
    "routed_scaling_factor": GROUPS["factor"],
}


@pytest.mark.parametrize(
    ("method", "sizes"), [("group_limited_greedy", GROUPS), ("greedy", {"factor": 2.5})]
)
def test_deepseek_v2(device, method, sizes):
    block = random_block("deepseek_v2", "DeepseekV2Moe", **DEEPSEEK, topk_method=method)
    router = Router(block.gate.weight, Routing.named("device_limited", 3, **sizes))
    layer = Moe(routed(block), router, shared=shared(block.shared_experts), device=device)
    assert_same(layer, block)


@pytest.mark.parametrize("renormalize", [True, False])
def test_deepseek_v3_with_negative_biases(device, renormalize):
    block = random_block("deepseek_v3", "DeepseekV3MoE", **DEEPSEEK, norm_topk_prob=renormalize)
    block.gate.e_score_correction_bias -= 1.5
    routing = Routing.named("deepseek_v3", 3, **GROUPS)
    router = Router(
        block.gate.weight,
        routing if renormalize else dataclasses.replace(routing, renormalize=False),
        selection_bias=block.gate.e_score_correction_bias,
    )
    layer = Moe(routed(block), router, shared=shared(block.shared_experts), device=device)
    assert_same(layer, block)


def test_gpt_oss_beyond_its_limit(device):
    settings = {"num_local_experts": E, "num_experts_per_tok": 4, "intermediate_size": F}
    block = random_block("gpt_oss", "GptOssMLP", **settings)
    theirs = block.experts
    theirs.gate_up_proj *= 4
    assert (torch.from_numpy(X[0]) @ theirs.gate_up_proj > 7).float().mean() > 0.05
    experts = Experts(
        gate=theirs.gate_up_proj.mT[:, 0::2],
        up=theirs.gate_up_proj.mT[:, 1::2],
        down=theirs.down_proj.mT,
        gate_bias=theirs.gate_up_proj_bias[:, 0::2],
        up_bias=theirs.gate_up_proj_bias[:, 1::2],
        down_bias=theirs.down_proj_bias,
        clamped_gate=ClampedGate(),
    )
    router = Router(block.router.weight, Routing.named("gpt_oss", 4), bias=block.router.bias)
    assert_same(Moe(experts, router, device=device), block)


@pytest.mark.parametrize("epsilon", [0.01, 0.2])
def test_phimoe(device, epsilon):
    settings = {"num_local_experts": E, "num_experts_per_tok": 2, "intermediate_size": F}
    block = random_block("phimoe", "PhimoeSparseMoeBlock", **settings, router_jitter_noise=epsilon)
    routing = dataclasses.replace(Routing.named("sparse_mixer", 2), mixer_epsilon=epsilon)
    layer = Moe(routed(block), Router(block.router.weight, routing), device=device)
    assert np.any(layer.with_routes(X)[1].weights < 1)
    assert_same(layer, block)
