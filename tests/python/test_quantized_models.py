"""Models whose checkpoints are quantized, against twins that hold the same values as floats."""

import re
import warnings
import zlib

import numpy as np
import pytest
import torch

import checkpoints
import narrowgauge
import oracles
import stored
from narrowgauge import CheckpointError, _core, _options
from stored import AWQ, FP8, GPTQ, INT4, Integers, compressed_config, modelopt_config

TOKENS = oracles.random_tokens(20, 211)
FP8_STATIC = {**FP8, "activation_scheme": "static"}
DOWN = "model.layers.1.mlp.down_proj"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def twins(tiny, tmp_path):
    def write(quantization, make, model="llama", **options):
        return stored.write_twins(tiny(model), tmp_path, quantization, make, **options)

    return write


def seed_of(name):
    return zlib.crc32(name.encode())


def integers(name, n, k, **options):
    return Integers.random(n, k, seed=seed_of(name), **options)


def gptq(name, n, k, **options):
    return stored.gptq(integers(name, n, k, **options))


def fp8(name, n, k):
    return stored.fp8(n, k, seed=seed_of(name))


def with_tensors(module, **tensors):
    module.tensors |= {f".{name}": tensor for name, tensor in tensors.items()}
    return module


def logits(folder, device="cpu", tokens=TOKENS, **options):
    return narrowgauge.load(folder, device=device, dtype="float32", **options).logits(tokens)


def assert_same_model(folder, twin, device="cpu", **options):
    expected = oracles.logits(oracles.load(twin), TOKENS)
    for count in (1, len(TOKENS)):
        actual = logits(folder, device, TOKENS[:count], **options)
        assert oracles.relative_error(actual, expected[:count]) < 2e-5


def describe(folder, **options):
    return _core.describe_model(folder, _options.LoadOptions(device="cpu", **options).native())


def products(folder):
    return [each.name for each in describe(folder).projections]


MERGED = ["qkv", "output", "gate_up", "down", "head"]


def test_unlike_scales_merge_exactly(twins, device):
    folder, twin = twins(FP8, fp8)
    assert products(folder) == MERGED
    assert_same_model(folder, twin, device, weight_only=True)


def test_blocks_merge_where_a_part_ends_within_one(twins, device):
    config = {**FP8, "weight_block_size": [128, 128]}
    folder, twin = twins(
        config, lambda name, n, k: stored.fp8(n, k, (128, 128), seed=seed_of(name))
    )
    assert products(folder) == MERGED
    assert_same_model(folder, twin, device, weight_only=True)


@pytest.mark.parametrize("model", ["llama-biases", "gpt2-untied"])
def test_a_shared_act_order_merges(twins, device, model):
    def make(name, n, k):
        weight = integers(name, n, k)
        weight.groups = np.random.default_rng(0).permutation(weight.groups)
        return stored.gptq(weight) if n % 8 == k % 8 == 0 else None

    folder, twin = twins(GPTQ, make, model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*holds floats")
        assert len(products(folder)) == len(MERGED)
        assert_same_model(folder, twin, device)


def test_unlike_act_orders_are_kept_apart(twins, device):
    folder, twin = twins(GPTQ, lambda *module: gptq(*module, act_order=True), "llama-biases")
    apart = ["q_proj", "k_proj", "v_proj", "output", "gate_proj", "up_proj", "down", "head"]
    assert products(folder) == apart
    assert_same_model(folder, twin, device)


def test_formats_differ_between_layers_and_between_parts(twins, device):
    rules = {r".*\.0\..*(v|up)_proj": {"bits": 8}, r"-:.*\.1\..*(q|gate)_proj": {}}

    def make(name, n, k):
        if ".1." in name:
            return None if name.endswith(("q_proj", "gate_proj")) else gptq(name, n, k)
        return gptq(name, n, k, bits=8 if name.endswith(("v_proj", "up_proj")) else 4)

    folder, twin = twins({**GPTQ, "dynamic": rules}, make, "llama-biases")
    assert {"q_proj+k_proj", "v_proj", "q_proj", "k_proj+v_proj"} <= set(products(folder))
    assert_same_model(folder, twin, device)


def test_unlike_pre_quant_scales_are_kept_apart(twins, device):
    def make(name, n, k):
        factors = np.random.default_rng(seed_of(name)).uniform(0.5, 2, k).astype(np.float32)
        module = stored.modelopt_int4(integers(name, n, k, symmetric=True))
        module.values *= factors
        return with_tensors(module, pre_quant_scale=factors)

    assert_same_model(*twins(modelopt_config("W4A16_AWQ", group_size=32), make), device)


def test_a_pre_quant_scale_that_only_one_block_lacks_is_named(twins):
    def make(name, n, k):
        module = stored.modelopt_int4(integers(name, n, k, symmetric=True))
        has_one = name.endswith("down_proj") and name != DOWN
        return with_tensors(module, pre_quant_scale=np.ones(k, np.float32)) if has_one else module

    (warning,) = describe(twins(modelopt_config("W4A16_AWQ", group_size=32), make)[0]).warnings
    assert f'{DOWN}.pre_quant_scale" is missing' in warning


def test_gate_and_up_may_be_one_module(tmp_path, device):
    settings = {**checkpoints.TINY["llama"], "model_type": "phi3", "pad_token_id": None}
    source = checkpoints.write_random(tmp_path / "source", settings)
    config = {**FP8, "weight_block_size": [128, 128]}
    folders = stored.write_twins(
        source, tmp_path, config, lambda _, n, k: stored.fp8(n, k, (128, 128))
    )
    assert_same_model(*folders, device, weight_only=True)


@pytest.mark.parametrize("size", [16, 48])
def test_any_group_size_runs(twins, device, size):
    folders = twins({**GPTQ, "group_size": size}, lambda *module: gptq(*module, group_size=size))
    with pytest.warns(UserWarning, match=f"groups of {size} inputs are padded"):
        assert_same_model(*folders, device)


@pytest.mark.parametrize("model", ["llama", "llama-tied"])
def test_the_head_and_the_embedding_may_be_quantized(twins, device, model):
    config = compressed_config(INT4, ignore=["re:.*_proj"])
    folder, twin = twins(
        config,
        lambda *module: stored.compressed(integers(*module)),
        model,
        wanted=lambda name: name.endswith(("lm_head", "embed_tokens")),
    )
    assert_same_model(folder, twin, device)
    assert describe(folder).weight_bytes < describe(twin).weight_bytes - 211 * 96 * 3


def test_a_tied_table_is_held_once_on_a_cpu(tiny):
    model = describe(tiny("llama-tied"))
    assert model.weight_bytes == sum(each.count * each.bytes for each in model.projections)


def test_scales_keep_their_type_in_a_model_of_another(tmp_path):
    source = checkpoints.write_random(
        tmp_path / "source", checkpoints.TINY["llama"], torch.bfloat16
    )
    folder, twin = stored.write_twins(source, tmp_path, GPTQ, gptq)
    assert describe(folder).checkpoint_dtype == "bfloat16"
    assert_same_model(folder, twin)


def is_first_qkv(name):
    return re.search(r"layers\.0\.self_attn\.[qkv]_proj$", name) is not None


def assert_rounds_input(twins, device, config, make, round_input):
    """Against transformers, with `round_input(name, x)` before the first block's q, k and v.

    Only those are quantized. Behind them, the last bits of a sum would flip later codes, and the
    flips multiply until they are as large as the rounding that is being tested.
    """
    folder, twin = twins(config, make, wanted=is_first_qkv)
    model = oracles.load(twin)
    unrounded = oracles.logits(model, TOKENS)
    for name, module in model.named_modules():
        if is_first_qkv(name):
            module.register_forward_pre_hook(lambda _, x, name=name: round_input(name, x[0]))
    expected = oracles.logits(model, TOKENS)
    assert oracles.relative_error(unrounded, expected) > 1e-2
    for count in (1, len(TOKENS)):
        with pytest.warns(UserWarning, match="floats"):
            actual = logits(folder, device, TOKENS[:count])
        assert oracles.relative_error(actual, expected[:count]) < 1e-3


def e4m3(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def test_each_part_has_its_own_input_scale(twins, device):
    def scale(name):
        return np.float32({"q": 0.011, "k": 0.003, "v": 0.007}[name.removesuffix("_proj")[-1]])

    def make(name, n, k):
        return with_tensors(fp8(name, n, k), input_scale=scale(name))

    assert_rounds_input(twins, device, FP8_STATIC, make, lambda name, x: e4m3(x, scale(name)))


def test_an_upper_bound_saturates_activations(twins, device):
    def make(name, n, k):
        return stored.fp8(n, k, (1, k), seed=seed_of(name))

    def round_tokens(_, x):
        return e4m3(x, x.abs().amax(-1, True).clamp(max=0.75) / 448)

    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 0.75}
    assert_rounds_input(twins, device, config, make, round_tokens)


def test_ue8m0_makes_activation_scales_powers_of_two(twins, device):
    def make(name, n, k):
        return stored.fp8(n, k, (128, 128), seed=seed_of(name))

    def round_groups(_, x):
        groups = x.split(128, -1)
        scales = (2 ** (group.abs().amax(-1, True) / 448).log2().ceil() for group in groups)
        return torch.cat(list(map(e4m3, groups, scales)), -1)

    config = {**FP8, "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    assert_rounds_input(twins, device, config, make, round_groups)


@pytest.mark.parametrize("group_size", [None, 32])
def test_qserve_is_known_by_its_tensors(twins, device, group_size):
    def make(_, n, k):
        return stored.qserve(n, k, group_size) if n % 32 == k % 32 == 0 else None

    folder, twin = twins(None, make)
    assert describe(folder).projections[0].scheme.name.startswith("w4a8-int8")
    assert_same_model(folder, twin, device, weight_only=True)


def test_a_missing_input_scale_is_an_error_unless_it_is_not_needed(twins):
    folder, twin = twins(FP8_STATIC, fp8)
    with pytest.raises(CheckpointError, match=r'safetensors: .*q_proj\.input_scale" is missing'):
        logits(folder)
    assert_same_model(folder, twin, weight_only=True)


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_a_bad_input_scale_is_named(twins, scale):
    folder, _ = twins(
        FP8_STATIC, lambda *module: with_tensors(fp8(*module), input_scale=np.float32(scale))
    )
    with pytest.raises(CheckpointError, match=r'safetensors: .*q_proj\.input_scale" must be'):
        logits(folder)


def test_activations_that_no_product_takes_stay_floats_with_a_warning(twins):
    config = compressed_config(INT4, {"num_bits": 4, "strategy": "token", "dynamic": True})
    folders = twins(config, lambda *module: stored.compressed(integers(*module)))
    with pytest.warns(UserWarning, match="stay unquantized: .*int4 activations"):
        assert_same_model(*folders)


def test_floats_that_the_config_would_round_stay_floats_with_a_warning(twins):
    inputs = {"type": "float", "strategy": "token", "dynamic": True}
    folders = twins(compressed_config(None, inputs), lambda *_: None)
    with pytest.warns(UserWarning, match="stored as floats"):
        assert_same_model(*folders)
    assert_same_model(*folders, weight_only=True)

    folder, _ = twins(compressed_config(INT4, format="dense"), lambda *_: None)
    with pytest.warns(UserWarning, match="stored as floats"):
        logits(folder, weight_only=True)


def test_an_adapter_beside_the_weights_is_reported(folder):
    (folder / "adapter_config.json").write_text("{}")
    (warning,) = describe(folder).warnings
    assert "adapter_config.json: the adapter is not applied" in warning


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8-fp8"])
def test_a_scheme_requantizes_with_a_warning(twins, scheme):
    folder, twin = twins(GPTQ, lambda *module: gptq(*module, act_order=True))
    with pytest.warns(UserWarning, match=f"requantized to {scheme}"):
        requantized = logits(folder, scheme=scheme)
    np.testing.assert_array_equal(requantized, logits(twin, scheme=scheme))
    np.testing.assert_array_equal(logits(folder, scheme="none"), logits(twin))


def test_the_tensors_decide_what_is_quantized(twins):
    def awq(name, n, k):
        return None if name == DOWN else stored.awq(integers(name, n, k))

    assert_same_model(*twins({**AWQ, "modules_to_not_convert": ["mlp.gate", "1.mlp.down"]}, awq))
    with pytest.warns(UserWarning, match=f'{DOWN}.weight" holds floats'):
        assert_same_model(*twins(AWQ, awq))


def test_a_config_that_demands_missing_tensors_is_an_error(twins):
    folder, _ = twins(GPTQ, lambda *_: None)
    with pytest.raises(CheckpointError, match=r'q_proj\.weight" holds floats, but the config'):
        logits(folder)
    empty = stored.Module({}, np.zeros(0))
    folder, _ = twins(GPTQ, lambda name, n, k: empty if name == DOWN else gptq(name, n, k))
    with pytest.raises(CheckpointError, match=rf"safetensors: .* is missing, .*{DOWN}\.qweight"):
        logits(folder)


def test_quantized_tensors_without_a_config_are_an_error(twins):
    for make in (gptq, fp8):
        with pytest.raises(CheckpointError, match=r"q_proj\.q?weight.* config declares"):
            logits(twins(None, make)[0])


def test_a_weight_of_another_shape_is_named(twins):
    folder, _ = twins(GPTQ, lambda name, n, k: gptq(name, n, k + 8 * (name == DOWN)))
    message = rf'{DOWN}\.qweight" .* \[96, 208\], but config.json implies \[96, 200\]'
    with pytest.raises(CheckpointError, match=message):
        logits(folder)


def test_surplus_tensors_are_reported_but_not_biases_of_zeros(twins):
    def make(name, n, k):
        module = with_tensors(gptq(name, n, k), bias=np.full(n, name == DOWN, np.float16))
        return with_tensors(module, extra=np.zeros(1)) if name == DOWN else module

    unused = describe(twins(GPTQ, make)[0]).unused_tensors
    assert unused == [f"{DOWN}.bias", f"{DOWN}.extra"]
