"""The families with experts, against transformers."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers

import mixture_families
import narrowgauge
import oracles
from checkpoints import change_tensor
from mixture_families import CONFIGS, MAIN
from oracles import as_float64, relative_error
from test_adapted_models import change_tensors, train, with_peft
from test_cached_models import ELEMENTS, RoundingCache, by_token, plain_beam_search
from test_families import with_config

# Longer than every window and original context, and than two pages of the cache.
TOKENS = oracles.random_tokens(131, vocabulary=211)
PROMPTS = [TOKENS[:60], TOKENS[60:61], TOKENS[61:]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

pytestmark = pytest.mark.filterwarnings("error:.*not used by this model")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def folder(name):
        return mixture_families.write(tmp_path_factory.mktemp(name), CONFIGS[name])

    return folder


def load(folder, device="cpu", dtype="float32", **options):
    return narrowgauge.load(folder, device=device, dtype=dtype, **options)


def expected_logits(folder, dtype=torch.float32):
    return oracles.logits(mixture_families.load(folder, dtype), TOKENS)


def errors_by_token(actual, expected):
    actual, expected = as_float64(actual), as_float64(expected)
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("device", [*DEVICES, "reference"])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_hidden_states_match_transformers(family, name, device):
    oracle, model = mixture_families.load(family(name)), load(family(name), device)
    with torch.inference_mode():
        expected = oracle(torch.tensor([TOKENS]), output_hidden_states=True)
    for count in (1, 5, len(TOKENS)):
        assert relative_error(model.logits(TOKENS[:count]), expected.logits[0, :count]) < 1e-5

    states = torch.from_numpy(model.hidden_states(TOKENS))
    for ours, theirs in zip(
        [*states[:-1], oracle.model.norm(states[-1])], expected.hidden_states, strict=True
    ):
        assert relative_error(ours, theirs[0]) < 1e-5


@pytest.mark.parametrize("name", CONFIGS)
def test_no_route_in_these_models_is_nearly_tied(family, name):
    """So any device that is sound in float32 picks the experts that transformers does."""
    oracle = mixture_families.load(family(name))
    exact = oracles.logits(oracle, TOKENS)
    routers = [each for each in oracle.modules() if type(each).__name__.endswith("Router")]
    for router in routers:
        router.register_forward_pre_hook(lambda _, x: x[0] * (1 + 1e-5 * torch.randn_like(x[0])))
    torch.manual_seed(0)
    assert routers
    for _ in range(4):
        assert errors_by_token(oracles.logits(oracle, TOKENS), exact).max() < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_16_bits_are_as_accurate_as_in_transformers(family, name, dtype, device, tmp_path):
    def errors(folder):
        exact = expected_logits(folder)
        theirs = expected_logits(folder, getattr(torch, dtype))
        ours = load(folder, device, dtype).logits(TOKENS)
        return errors_by_token(ours, exact), errors_by_token(theirs, exact)

    ours, theirs = errors(
        with_config(family(name), tmp_path, mixture_families.with_every_expert(name))
    )
    assert np.linalg.norm(ours) < 2 * np.linalg.norm(theirs)
    # Roundings give a few tokens other experts, and those pass a little of it on to later ones.
    ours, theirs = errors(family(name))
    assert np.median(ours) < 2 * np.median(theirs)


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_of_transformers_4_mean_the_same(family, name, tmp_path):
    old = with_config(family(name), tmp_path, CONFIGS[name])
    np.testing.assert_array_equal(load(old).logits(TOKENS), load(family(name)).logits(TOKENS))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", {"sliding_window": None}),
        ("qwen2", {"norm_topk_prob": True}),
        ("qwen2", {"max_window_layers": 3}),
        ("qwen3", {"num_experts_per_tok": 2}),
        ("deepseek-v2", {"topk_method": "greedy"}),
        ("deepseek-v3", {"topk_group": 3}),
        ("deepseek-v3", {"routed_scaling_factor": 2.5}),
        ("deepseek-v3", {"norm_topk_prob": None}),
        ("deepseek-v3", {"rope_interleave": False}),
        ("gpt-oss", {"swiglu_limit": 8.0}),
        ("gpt-oss", {"layer_types": ["full_attention"] * 3}),
    ],
)
def test_each_setting_shows_in_these_models(family, name, change, tmp_path):
    changed = with_config(family(name), tmp_path, {**CONFIGS[name], **change})
    assert relative_error(load(changed).logits(TOKENS), load(family(name)).logits(TOKENS)) > 1e-3


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, '"num_experts_per_tok" must be at most .* 5'),
        ("mixtral", {"num_local_experts": 1025}, '"num_local_experts" must be .* 1 to 1024'),
        ("mixtral", {"norm_topk_prob": False}, '"norm_topk_prob"'),
        ("mixtral", {"layer_types": ["full_attention"] * 3}, r'"layer_types\[0\]"'),
        ("qwen2", {"decoder_sparse_step": 0}, '"decoder_sparse_step"'),
        ("qwen3", {"num_local_experts": 8}, '"num_local_experts" must equal num_experts'),
        ("qwen3", {"shared_expert_intermediate_size": 64}, '"shared_expert_intermediate_size"'),
        ("deepseek-v2", {"n_group": None}, '"n_group" .* but is missing'),
        ("deepseek-v2", {"num_experts_per_tok": None}, '"num_experts_per_tok" .* but is missing'),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, '"topk_method"'),
        ("deepseek-v2", {"scoring_func": "sigmoid"}, '"scoring_func" must be softmax'),
        ("deepseek-v2", {"norm_topk_prob": True}, '"norm_topk_prob"'),
        ("deepseek-v3", {"n_group": 5}, '"n_group" must divide the 12 experts'),
        ("deepseek-v3", {"n_group": 12}, '"n_group" must leave two experts in a group'),
        ("deepseek-v3", {"topk_group": 5}, '"topk_group" must be at most n_group'),
        ("deepseek-v3", {"num_experts_per_tok": 7}, '"topk_group" must keep enough groups of 3'),
        ("deepseek-v3", {"moe_layer_freq": 2}, '"moe_layer_freq"'),
        ("deepseek-v3", {"num_key_value_heads": 2}, '"num_key_value_heads" must equal'),
        ("deepseek-v3", {"kv_lora_rank": 513}, '"kv_lora_rank"'),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, '"qk_rope_head_dim" must be even'),
        ("gpt-oss", {"experts_per_token": 4}, '"experts_per_token" must equal'),
        ("gpt-oss", {"hidden_act": "gelu"}, '"hidden_act" must be silu'),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused(family, name, change, message, tmp_path):
    changed = with_config(family(name), tmp_path, {**CONFIGS[name], **change})
    with pytest.raises(narrowgauge.CheckpointError, match=f"config.json: {message}"):
        load(changed)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen2", "deepseek-v3", "gpt-oss"])
def test_every_way_to_generate_agrees_with_one_pass(family, name, device):
    model = load(family(name), device)
    plain = [model.generate(prompt, max_tokens=12) for prompt in PROMPTS]
    for prompt, tokens in zip(PROMPTS, plain, strict=True):
        assert model.logits(prompt + tokens[:-1])[-12:].argmax(-1).tolist() == tokens
    assert model.generate_batch(PROMPTS, max_tokens=12) == plain

    draft = load(family(name), device, scheme="w4a16")
    streams = model.stream_batch(PROMPTS, max_tokens=12, draft=draft, draft_tokens=4)
    assert list(map(list, streams)) == plain
    assert 0 < sum(s.accepted_tokens for s in streams) < sum(s.proposed_tokens for s in streams)

    beams = [plain_beam_search(model, prompt, steps=6, width=3) for prompt in PROMPTS[:2]]
    assert model.generate_batch(PROMPTS[:2], max_tokens=6, beams=3) == beams


class RoundingLatentCache(transformers.DynamicCache):
    """A token's latent vector and its rotated channels share one scale."""

    def __init__(self, round_states):
        super().__init__()
        self.round_states = round_states

    def update(self, latent, rotated, *arguments):
        both = self.round_states(torch.cat([latent, rotated], -1).numpy(), "k_scale")
        parts = torch.from_numpy(both).split([latent.shape[-1], rotated.shape[-1]], -1)
        return super().update(*parts, *arguments)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ELEMENTS)
@pytest.mark.parametrize(
    ("name", "cache"), [("deepseek-v3", RoundingLatentCache), ("gpt-oss", RoundingCache)]
)
def test_logits_match_with_a_cache_that_rounds_alike(family, name, cache, kind, device, tmp_path):
    """A last bit can tip a code, but that does far less than rounding them all."""
    folder = with_config(family(name), tmp_path, mixture_families.with_every_expert(name))
    with torch.inference_mode():
        oracle = mixture_families.load(folder)
        expected = oracle(torch.tensor([TOKENS]), past_key_values=cache(by_token(kind))).logits[0]
    errors = errors_by_token(load(folder, device, kv_cache=kind).logits(TOKENS), expected)
    unrounded = errors_by_token(expected_logits(folder), expected)
    assert np.median(errors) < np.median(unrounded) / 5


def rounded(weight, scheme):
    return torch.from_numpy(narrowgauge.quantize(weight.contiguous(), scheme).dequantize())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8-fp8-tensor", "nvfp4"])
@pytest.mark.parametrize("name", ["qwen2", "deepseek-v3", "gpt-oss"])
def test_a_scheme_rounds_each_expert_alone_and_no_router(family, name, scheme, device):
    oracle = mixture_families.load(family(name))
    for key, tensor in oracle.model.layers.state_dict().items():
        if tensor.ndim == 3 and name == "gpt-oss":
            matrices = tensor.mT
        elif tensor.ndim == 3:
            matrices = [half for expert in tensor for half in expert.chunk(1 + ("gate" in key))]
        else:
            is_projection = key.endswith(("_proj.weight", "_mqa.weight")) and "kv_b" not in key
            matrices = [tensor] if is_projection else []
        for matrix in matrices:
            matrix.copy_(rounded(matrix, scheme))
    model = load(family(name), device, scheme=scheme, weight_only=True)
    assert relative_error(model.logits(TOKENS[:20]), oracles.logits(oracle, TOKENS[:20])) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags",
    [
        "--dtype float32 --scheme w8a8-int8",
        "--dtype bfloat16",
        "--dtype bfloat16 --scheme w8a8-fp8-block",
        "--dtype float16 --scheme w4a16 --kv-cache fp8",
    ],
)
@pytest.mark.parametrize("name", ["qwen2", "deepseek-v3", "deepseek-v3-odd", "gpt-oss"])
def test_each_layer_agrees_with_the_reference(verify, family, name, flags, device):
    status, report, _ = verify(family(name), "--device", device, *flags.split())
    assert (status, len(report["layers"])) == (0, 8)


def swap_two_rows(tensor):
    return tensor[[1, 0, *range(2, len(tensor))]]


@pytest.mark.parametrize(
    ("tensor", "change", "dtype"),
    [
        ("experts.2.down_proj.weight", lambda x: x * 1.001, "float32"),
        ("experts.2.down_proj.weight", lambda x: -x, "bfloat16"),
        ("gate.weight", swap_two_rows, "bfloat16"),
    ],
)
def test_a_fault_in_one_expert_is_found(verify, with_fault, family, tensor, change, dtype):
    with_fault(f"model.layers.1.mlp.{tensor}", change)
    _, report, _ = verify(family("qwen3"), "--device", "cpu", "--dtype", dtype)
    assert [entry["name"] for entry in report["layers"] if entry["diverges"]] == ["block 1 mlp"]


def test_a_tie_that_falls_the_other_way_is_no_fault(verify, with_fault, tmp_path):
    """With a vocabulary of one, all tokens are alike, and one router can be made to tie on them."""
    folder = mixture_families.write(tmp_path / "model", {**CONFIGS["qwen3"], "vocab_size": 1})
    oracle, inputs = mixture_families.load(folder), []
    oracle.model.layers[1].mlp.gate.register_forward_pre_hook(lambda _, x: inputs.extend(x[0]))
    oracles.logits(oracle, [0])
    x = inputs[0].clone()
    tied = 1e-6 * torch.arange(7)

    router = "model.layers.1.mlp.gate.weight"
    change_tensor(folder, router, lambda rows: rows + torch.outer(tied - rows @ x, x / x.dot(x)))
    with_fault(router, torch.neg)
    assert verify(folder, "--device", "cpu")[0] == 0


def test_inspect_counts_experts_and_what_a_token_reads(family, command):
    result = command("inspect", family("deepseek-v3"), "--device", "cpu", "--json")
    report = json.loads(result.stdout)
    products = {each["name"]: each for each in report["projections"]}
    assert {name: (each["count"], *each["shape"]) for name, each in products.items()} == {
        "compression": (3, 64 + 32 + 16, 96),
        "query": (3, 4 * 40, 64),
        "into_latent": (3 * 4, 32, 24),
        "out_of_latent": (3 * 4, 16, 32),
        "output": (3, 96, 4 * 16),
        "gate_up": (1, 320, 96),
        "down": (1, 96, 160),
        "router": (2, 12, 96),
        "experts.gate_up": (24, 128, 96),
        "experts.down": (24, 96, 64),
        "shared.gate_up": (2, 128, 96),
        "shared.down": (2, 96, 64),
        "head": (1, 211, 96),
    }
    assert (report["experts"], report["experts_per_token"]) == (12, 3)
    assert report["cache_bytes_per_token"] == 3 * (32 + 16) * 4

    idle = 2 * 9 * (products["experts.gate_up"]["bytes"] + products["experts.down"]["bytes"])
    other_tokens = 210 * 96 * 4
    assert report["weight_bytes_per_token"] == report["weight_bytes"] - idle - other_tokens


@pytest.mark.parametrize("name", MAIN)
def test_inspect_plans_for_a_gpu(family, command, name):
    result = command("inspect", family(name), "--card", "h100", "--scheme", "w4a16", "--json")
    report = json.loads(result.stdout)
    schemes = {each["name"]: each["scheme"] for each in report["projections"]}
    assert (schemes["router"], schemes["experts.down"]) == ("none", "w4a16")
    stored = mixture_families.load(family(name)).state_dict()
    assert report["parameters"] == sum(tensor.numel() for tensor in stored.values())


ATTENTION = r".*self_attn\..*proj.*"


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen2", f"{ATTENTION}|.*shared_expert_gate"),
        ("deepseek-v2-lite", ATTENTION),
        ("deepseek-v3", ATTENTION),
        ("gpt-oss", ATTENTION),
    ],
)
def test_an_adapter_reaches_attention(family, name, targets, dora, device, tmp_path):
    adapter = train(family(name), tmp_path, target_modules=targets, use_dora=dora)
    expected = with_peft(mixture_families.load(family(name)), adapter)
    logits = load(family(name), device, adapter=adapter).logits(TOKENS[:20])
    assert relative_error(logits, expected) < 1e-5


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_of_experts_is_refused(family, tmp_path):
    stacks = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    with pytest.raises(narrowgauge.CheckpointError, match='"target_parameters" must be unset'):
        load(family("qwen3"), adapter=train(family("qwen3"), tmp_path / "stacks", **stacks))

    adapter = train(family("qwen3"), tmp_path / "modules", target_modules=["q_proj"])
    module = "base_model.model.model.layers.0.mlp.experts.1.down_proj"
    change_tensors(adapter, lambda _: {f"{module}.lora_A.weight": torch.ones(4, 64)})
    with pytest.raises(narrowgauge.CheckpointError, match=f"{module}.* adapts an expert"):
        load(family("qwen3"), adapter=adapter)
