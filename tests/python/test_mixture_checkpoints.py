"""Experts as checkpoints hold them, against twins that hold the same values as floats."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import mixture_families
import oracles
import stored
from mixture_families import CONFIGS, MAIN
from narrowgauge import CheckpointError
from stored import AWQ, FP8, GPTQ, INT4, compressed_config, modelopt_config
from test_quantized_models import describe, fp8, gptq, integers, logits, seed_of, with_tensors

TOKENS = oracles.random_tokens(20, 211)
EXPERTS = "model.layers.1.mlp.experts."
FP8_BLOCKS = {**FP8, "weight_block_size": [32, 32]}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """With `stacked`, under the names that transformers has in memory."""

    @functools.cache
    def folder(name, stacked=False):
        path = tmp_path_factory.mktemp(name)
        return mixture_families.write(path, CONFIGS[name], save_original_format=not stacked)

    return folder


def rewritten(source, folder, change, quantization=None):
    """`change` gives the tensors to add or replace, and None for those to drop."""
    tensors = stored.tensors_in(source)
    tensors |= change(tensors)
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    config = json.loads((source / "config.json").read_text())
    return stored.write(folder, quantization, {}, config, kept)


def assert_same_model(folder, twin, device):
    expected = oracles.logits(mixture_families.load(twin), TOKENS)
    for count in (1, len(TOKENS)):
        actual = logits(folder, device, TOKENS[:count], weight_only=True)
        assert oracles.relative_error(actual, expected[:count]) < 2e-5


def assert_dequantizes_to(folder, twin):
    plain, warnings = stored.dequantized(folder)
    np.testing.assert_equal(plain, {k: v.numpy() for k, v in stored.tensors_in(twin).items()})
    assert warnings == []


@pytest.mark.parametrize("name", MAIN[:-1])
def test_stacks_and_modules_are_one_model(family, name):
    stacks = stored.tensors_in(family(name, stacked=True))
    assert "model.layers.2.mlp.experts.gate_up_proj" in stacks
    assert not any(each.ndim == 3 for each in stored.tensors_in(family(name)).values())
    np.testing.assert_array_equal(logits(family(name, stacked=True)), logits(family(name)))


def test_gpt_oss_with_its_stacks_taken_apart(family, tmp_path):
    def take_apart(tensors):
        changes = {}
        for key in [key for key in tensors if ".experts." in key]:
            parent, stack = key.rsplit(".", 1)
            ending = "bias" if stack.endswith("bias") else "weight"
            changes[key] = None
            for expert, part in enumerate(tensors[key]):
                rows = part.t()
                halves = {"gate": rows[0::2], "up": rows[1::2]}
                for module, tensor in (halves if "gate" in stack else {"down": rows}).items():
                    changes[f"{parent}.{expert}.{module}_proj.{ending}"] = tensor
        return changes

    apart = rewritten(family("gpt-oss"), tmp_path, take_apart)
    np.testing.assert_array_equal(logits(apart), logits(family("gpt-oss")))


def is_linear(name):
    return name.endswith(("_proj", "_mqa", ".w1", ".w2", ".w3"))


def is_linear_or_router(name):
    return is_linear(name) or name.endswith(".gate")


def scrambled(name, n, k):
    """A gate and its up are calibrated on the same tokens, and so share their order."""
    weight = integers(name, n, k)
    twin = re.sub(r"w3$|up_proj$", lambda end: "w1" if end[0] == "w3" else "gate_proj", name)
    weight.groups = np.random.default_rng(seed_of(twin)).permutation(weight.groups)
    return stored.gptq(weight)


def smoothed(name, n, k):
    module = stored.modelopt_int4(integers(name, n, k, symmetric=True))
    scales = 2.0 ** np.random.default_rng(seed_of(name)).integers(-1, 2, k).astype(np.float32)
    module.values = module.values * scales
    return with_tensors(module, pre_quant_scale=scales.astype(np.float32))


def of_unlike_formats(name, n, k):
    """As when calibration never reached an expert, and it was kept wider."""
    return gptq(name, n, k, bits=8 if ".experts.2." in name else 4)


FORMATS = {
    "gptq": (GPTQ, gptq),
    "gptq-act-order": ({**GPTQ, "desc_act": True}, scrambled),
    "gptq-dynamic": ({**GPTQ, "dynamic": {r".*experts\.2\.": {"bits": 8}}}, of_unlike_formats),
    "awq": (AWQ, lambda *module: stored.awq(integers(*module))),
    "compressed-tensors": (
        compressed_config(INT4),
        lambda *module: stored.compressed(integers(*module)),
    ),
    "modelopt": (modelopt_config("W4A16_AWQ", group_size=32), smoothed),
    "fp8": (FP8, fp8),
    "fp8-blocks": (
        FP8_BLOCKS,
        lambda name, n, k: stored.fp8(n, k, (32, 32), ".weight_scale_inv", seed_of(name)),
    ),
}


@pytest.mark.parametrize("name", ["mixtral", "deepseek-v3"])
@pytest.mark.parametrize("producer", FORMATS)
def test_each_expert_is_a_module_of_its_producer(family, name, producer, device, tmp_path):
    wanted = is_linear_or_router if producer.startswith("gptq") else is_linear
    folder, twin = stored.write_twins(family(name), tmp_path, *FORMATS[producer], wanted)
    assert_same_model(folder, twin, device)
    assert_dequantizes_to(folder, twin)


def test_experts_that_declare_nothing_are_known_by_their_tensors(family, device, tmp_path):
    def make(_, n, k):
        module = stored.qserve(n, k, group_size=32)
        module.tensors[".s1_scales"] = module.tensors[".s1_scales"] / 4
        module.values = module.values / 4
        return module

    twins = stored.write_twins(family("qwen3"), tmp_path, None, make, is_linear)
    assert_same_model(*twins, device)


def quantized_stacks(source, tmp_path, quantization, make):
    """`make` gives a stack's tensors, by what follows its name, and the floats that they are."""
    codes, values = {}, {}
    for name, stack in stored.tensors_in(source).items():
        if stack.ndim == 3:
            tensors, values[name] = make(name, *stack.shape)
            codes |= {name: None} | {name + ending: each for ending, each in tensors.items()}
    return (
        rewritten(source, tmp_path / "quantized", lambda _: codes, quantization),
        rewritten(source, tmp_path / "twin", lambda _: values),
    )


def fp8_stack(name, experts, n, k):
    modules = [stored.fp8(n, k, (32, 32), seed=seed_of(name) + each) for each in range(experts)]
    tensors = {
        "": torch.stack([module.tensors[".weight"] for module in modules]),
        "_scale_inv": np.stack([module.tensors[".weight_scale"] for module in modules]),
    }
    return tensors, np.stack([module.values for module in modules])


def mxfp4_stack(name, experts, k, n):
    """Any bytes are valid codes, and transformers says what they stand for."""
    random = torch.Generator().manual_seed(seed_of(name))
    shape = (experts, n, k // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=random)
    least = 123 if "gate" in name else 118
    scales = torch.randint(least, least + 3, shape, dtype=torch.uint8, generator=random)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, values


ONLY_EXPERTS = {"modules_to_not_convert": ["self_attn"]}
MXFP4 = {"quant_method": "mxfp4", **ONLY_EXPERTS}


@pytest.mark.parametrize(
    ("name", "quantization", "make", "element"),
    [
        ("qwen3", FP8_BLOCKS | ONLY_EXPERTS, fp8_stack, "float8_e4m3fn"),
        ("gpt-oss", MXFP4, mxfp4_stack, "float4_e2m1fn"),
    ],
)
def test_quantized_stacks_keep_their_codes(
    family, name, quantization, make, element, device, tmp_path
):
    folder, twin = quantized_stacks(family(name, stacked=True), tmp_path, quantization, make)
    assert_same_model(folder, twin, device)
    assert_dequantizes_to(folder, twin)
    products = describe(folder, weight_only=True).projections
    assert {each.element for each in products if "experts" in each.name} == {element}


def test_a_transposed_stack_of_codes_is_refused(family, tmp_path):
    folder, _ = quantized_stacks(family("gpt-oss"), tmp_path, FP8_BLOCKS, fp8_stack)
    with pytest.raises(CheckpointError, match='gate_up_proj" is quantized, but this family'):
        describe(folder)


def changing(name, change):
    return lambda tensors: {name: change(tensors[name])}


@pytest.mark.parametrize(
    ("name", "stacked", "tensor", "change", "message"),
    [
        ("qwen3", False, "experts.0.gate_proj.weight", lambda _: None, "is missing"),
        ("qwen3", False, "experts.6.down_proj.weight", lambda _: None, "is missing"),
        ("qwen3", False, "experts.3.up_proj.weight", torch.t, r"has shape \[96, 64\], but"),
        ("qwen3", False, "experts.3.up_proj.weight", lambda x: x / 0, ".*finite"),
        ("qwen3", False, "gate.weight", lambda x: x[:5], r"has .* implies \[7, 96\]"),
        ("qwen3", True, "experts.gate_up_proj", lambda _: None, "is missing"),
        ("qwen3", True, "experts.down_proj", lambda x: x[:6], r"has .* implies \[7, 96, 64\]"),
        ("qwen3", True, "experts.down_proj", lambda x: x.mT, r"has .* implies \[7, 96, 64\]"),
        ("deepseek-v3", False, "gate.e_score_correction_bias", lambda _: None, "is missing"),
        ("deepseek-v3", False, "shared_experts.up_proj.weight", lambda _: None, "is missing"),
        ("gpt-oss", False, "experts.down_proj_bias", lambda x: x[0], r"has .* implies \[6, 96\]"),
    ],
)
def test_a_bad_tensor_is_named(family, name, stacked, tensor, change, message, tmp_path):
    tensor = f"model.layers.1.mlp.{tensor}"
    folder = rewritten(family(name, stacked), tmp_path, changing(tensor, change))
    with pytest.raises(CheckpointError, match=f'tensor "{tensor}".{message}'):
        logits(folder)


def poison_one_scale(scales):
    scales[4, 0, 0] = 255
    return scales


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("_scales", lambda _: None, " is missing"),
        ("_blocks", lambda _: None, " is missing"),
        ("_blocks", lambda x: x[:5], " has shape .* first axis must count the 6 experts"),
        ("_blocks", lambda x: x[:, :64], r", in expert 0, .* config.json implies \[96, 160\]"),
        ("_scales", poison_one_scale, ", in expert 4, must be finite"),
    ],
)
def test_a_bad_part_of_a_quantized_stack_is_named(family, ending, change, message, tmp_path):
    sound, _ = quantized_stacks(family("gpt-oss"), tmp_path, MXFP4, mxfp4_stack)
    tensor = f"{EXPERTS}down_proj{ending}"
    folder = rewritten(sound, tmp_path / "bad", changing(tensor, change), MXFP4)
    with pytest.raises(CheckpointError, match=f'tensor "{tensor}"{message}'):
        logits(folder)


def test_the_layer_that_predicts_further_tokens_is_passed_over(family, tmp_path):
    source = family("deepseek-v3")
    known, unknown = (f"model.layers.{layer}.eh_proj.weight" for layer in (3, 4))
    folder = rewritten(source, tmp_path, lambda _: {known: np.ones(2), unknown: np.ones(2)})
    assert describe(folder).unused_tensors == [unknown]
