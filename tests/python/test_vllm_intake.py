"""The parts of the vLLM plugin that need no vLLM: naming, receiving and sharing out modules."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import narrowgauge
import oracles
import stored
from narrowgauge import CheckpointError, InvalidArgument
from narrowgauge.vllm import _intake
from narrowgauge.vllm._catalogue import Catalogue
from narrowgauge.vllm._options import Options
from stored import AWQ, FP8, GPTQ, INT4, compressed_config, modelopt_config
from test_mixture_checkpoints import smoothed
from test_quantized_models import FP8_STATIC, fp8, gptq, integers
from vllm_models import awq, fp8_blocks, fp8_static, nvfp4

N, K = 64, 256
MODULE = "layers.0.proj"
BLOCKS = {**FP8, "weight_block_size": [32, 128]}

PRODUCERS = {
    "awq": (AWQ, awq),
    "gptq-act-order": ({**GPTQ, "desc_act": True}, lambda *module: gptq(*module, act_order=True)),
    "compressed-tensors": (
        compressed_config(INT4),
        lambda *module: stored.compressed(integers(*module)),
    ),
    "modelopt-awq": (modelopt_config("W4A16_AWQ", group_size=32), smoothed),
    "modelopt-nvfp4": (modelopt_config("NVFP4"), nvfp4),
    "fp8-static": (FP8_STATIC, fp8_static),
    "fp8-blocks": (BLOCKS, lambda *module: fp8_blocks(*module, block=(32, 128))),
    "qserve": (None, lambda _, n, k: stored.qserve(n, k, group_size=32)),
}


def catalogue_of(folder, config, modules, rename=str, plain=None):
    stored.write(folder, config, modules, plain=plain)
    return Catalogue(folder, rename, pytest.fail)


def filled(catalogue, name, module, weight_only=True, change=lambda tensor, axis: tensor):
    intake = catalogue.intake(name, weight_only=weight_only)
    for tensor in intake.outline.tensors:
        assert not intake.is_complete
        values = torch.as_tensor(module.tensors[tensor.suffix])
        intake.put(tensor.suffix, change(values, tensor.channel_axis))
    assert intake.is_complete
    return intake


@pytest.fixture(params=PRODUCERS)
def produced(request, tmp_path):
    config, make = PRODUCERS[request.param]
    module = make(MODULE, N, K)
    return catalogue_of(tmp_path, config, {MODULE: module}), module


def matrix_of(weight):
    return narrowgauge.Linear(weight)(np.eye(weight.shape[1], dtype=np.float32)).T


@pytest.mark.parametrize(
    ("rows", "inputs"),
    [
        pytest.param(range(N), range(K), id="whole"),
        pytest.param(range(20, 43), range(K), id="rows-within-blocks"),
        pytest.param(range(N), range(128, 256), id="whole-groups"),
        pytest.param(range(N), range(72), id="ends-within-a-group"),
        pytest.param(range(N), range(72, 200), id="begins-within-a-group"),
    ],
)
def test_a_share_has_the_modules_values(produced, rows, inputs):
    catalogue, module = produced
    weight = filled(catalogue, MODULE, module).read(rows, inputs)
    assert oracles.relative_error(matrix_of(weight), module.values[rows][:, inputs]) < 1e-6


def test_padding_rows_are_zero(produced):
    catalogue, module = produced
    weight = filled(catalogue, MODULE, module).read([63, _intake.PADDING], range(K))
    assert oracles.relative_error(matrix_of(weight), [module.values[63], np.zeros(K)]) < 1e-6


def test_a_model_may_reorder_heads_by_the_channel_axis(produced):
    def swap_halves(tensor, axis):
        return tensor if axis is None else torch.cat(tensor.chunk(2, axis)[::-1], axis)

    catalogue, module = produced
    weight = filled(catalogue, MODULE, module, change=swap_halves).read(range(N), range(K))
    assert oracles.relative_error(matrix_of(weight), np.roll(module.values, N // 2, 0)) < 1e-6


def test_a_share_outlives_the_tensors_that_it_was_read_from(produced):
    catalogue, module = produced
    lent = []

    def lend(tensor, _):
        lent.append(tensor.clone(memory_format=torch.contiguous_format))
        return lent[-1]

    weight = filled(catalogue, MODULE, module, change=lend).read(range(N), range(K))
    for tensor in lent:
        tensor.reshape(-1).view(torch.uint8).zero_()
    assert oracles.relative_error(matrix_of(weight), module.values) < 1e-6


@pytest.mark.parametrize("producer", ["modelopt-nvfp4", "fp8-static", "fp8-blocks"])
def test_shares_of_quantized_activations_add_up(tmp_path, producer):
    config, make = PRODUCERS[producer]
    module = make(MODULE, N, K)
    catalogue = catalogue_of(tmp_path, config, {MODULE: module})
    x = oracles.normal(5, K)

    def product(inputs):
        weight = filled(catalogue, MODULE, module, weight_only=False).read(range(N), inputs)
        return narrowgauge.Linear(weight)(x[:, inputs])

    whole = product(range(K))
    assert oracles.relative_error(product(range(128)) + product(range(128, K)), whole) < 1e-6
    assert 1e-3 < oracles.relative_error(whole, x @ module.values.T) < 0.2


def test_rows_that_pad_a_batch_change_no_others(tmp_path):
    per_tensor = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    config = compressed_config(per_tensor, {**per_tensor, "dynamic": True})
    module = fp8(MODULE, N, K)
    catalogue = catalogue_of(tmp_path, config, {MODULE: module})
    weight = filled(catalogue, MODULE, module, weight_only=False).read(range(N), range(K))
    x = oracles.normal(5, K)
    x[3], x[4] = 1e30, np.nan

    scales = np.abs(x[:3]).max(-1, keepdims=True) / 448
    codes = torch.from_numpy(x[:3] / scales).to(torch.float8_e4m3fn).double().numpy()
    expected = codes * scales @ module.values.T
    assert oracles.relative_error(narrowgauge.Linear(weight)(x)[:3], expected) < 1e-6


@pytest.mark.parametrize(
    ("rows", "inputs", "message"),
    [
        (range(N), range(64), "256 inputs cannot be split into shares of 64, .* blocks of 128"),
        (range(N), range(192, 256), "256 inputs cannot be split into shares of 64"),
        (range(N), range(128, 384), "256 inputs from 128 on does not lie within the weight's 256"),
        ([N], range(K), "none beyond the weight's 64"),
    ],
)
def test_a_share_that_cannot_be_made_is_refused(tmp_path, rows, inputs, message):
    module = fp8_blocks(MODULE, N, K, block=(32, 128))
    catalogue = catalogue_of(tmp_path, BLOCKS, {MODULE: module})
    with pytest.raises(InvalidArgument, match=f"{MODULE}: .*{message}"):
        filled(catalogue, MODULE, module, weight_only=False).read(rows, inputs)


def test_tensors_must_arrive_once_and_as_stored(tmp_path):
    module = gptq(MODULE, N, K, act_order=True)
    intake = catalogue_of(tmp_path, GPTQ, {MODULE: module}).intake(MODULE, weight_only=False)
    tensors = {suffix: torch.as_tensor(each) for suffix, each in module.tensors.items()}
    with pytest.raises(CheckpointError, match=r"scales\" as bfloat16 \[8, 64\], .* as float16"):
        intake.put(".scales", tensors[".scales"].bfloat16())
    with pytest.raises(CheckpointError, match=r"as int32 \[64, 32\], .* as int32 \[32, 64\]"):
        intake.put(".qweight", tensors[".qweight"].T)
    for suffix in (".qweight", ".qzeros", ".scales"):
        intake.put(suffix, tensors[suffix])
    with pytest.raises(CheckpointError, match='scales" a second time'):
        intake.put(".scales", tensors[".scales"])
    with pytest.raises(CheckpointError, match=r"has not loaded .*g_idx"):
        intake.require_complete()
    with pytest.raises(CheckpointError, match='g_idx" was not relayed'):
        intake.read(range(N), range(K))
    with pytest.raises(CheckpointError, match=r"weight \[64, 256\], but .* needs \[64, 128\]"):
        intake.require_shape(64, 128)


def test_only_parts_that_agree_are_joined(tmp_path):
    scales = {"q": 0.5, "k": 0.5, "v": 0.25}
    modules = {name: fp8(name, N, K) for name in scales}
    for name, scale in scales.items():
        modules[name].tensors[".input_scale"] = np.float32(scale)
    catalogue = catalogue_of(tmp_path, FP8_STATIC, modules)
    parts = [filled(catalogue, *each, False).read(range(N), range(K)) for each in modules.items()]
    joined, apart = _intake.join_neighbours(parts)
    np.testing.assert_array_equal(
        joined.dequantize(), np.concatenate([modules["q"].values, modules["k"].values])
    )
    assert (joined.parts()["input_scale"], apart.parts()["input_scale"]) == (0.5, 0.25)


def test_layers_find_their_modules_under_vllms_names(tmp_path):
    names = ["old.0.q_proj", "old.0.v_proj", "old.0.gate_up_proj", "old.0.a", "old.0.b"]
    floats = {f"old.0.{leaf}.weight": oracles.normal(N, K) for leaf in ("k_proj", "o_proj")}
    modules = {name: awq(name, N, K) for name in names}
    catalogue = catalogue_of(tmp_path, AWQ, modules, lambda n: n.replace("old", "new"), floats)

    def claim(leaf):
        found = catalogue.claim_linear(f"new.0.{leaf}", {"ab": ["a", "b"]})
        return [name.removeprefix("new.0.") for name in found]

    assert claim("qkv_proj") == ["q_proj", "k_proj", "v_proj"]
    assert claim("gate_up_proj") == ["gate_up_proj"]
    assert claim("o_proj") == claim("absent") == []
    with pytest.raises(CheckpointError, match=r'"old\.0\.a" is quantized, but vLLM'):
        catalogue.check_claims()
    assert claim("ab") == ["a", "b"]
    catalogue.check_claims()

    keys = stored.Module({".weight": floats["old.0.k_proj.weight"]}, None)
    weight = filled(catalogue, "new.0.k_proj", keys).read(range(8), range(K))
    np.testing.assert_array_equal(weight.dequantize(), keys.tensors[".weight"][:8])
    with pytest.raises(CheckpointError, match=r'needs "new\.0\.c", which the checkpoint lacks'):
        catalogue.intake("new.0.c", weight_only=False)


def test_the_blocks_of_other_ranks_need_no_layers(tmp_path):
    modules = {name: awq(name, N, K) for name in ("l.1.experts.0.up", "l.10.experts.0.up")}
    catalogue = catalogue_of(tmp_path, AWQ, modules)
    assert catalogue.claim_experts("l.1.experts")
    assert not catalogue.claim_experts("l.2.experts")
    catalogue.check_claims()


def test_stacks_of_experts_are_refused(tmp_path):
    stack = {
        "l.0.experts.down_proj_blocks": np.zeros((2, N, 2, 16), np.uint8),
        "l.0.experts.down_proj_scales": np.zeros((2, N, 2), np.uint8),
    }
    catalogue = catalogue_of(tmp_path, {"quant_method": "mxfp4"}, {}, plain=stack)
    with pytest.raises(CheckpointError, match='down_proj" is a stack of quantized experts'):
        catalogue.claim_experts("l.0.experts")


def test_scales_of_an_activation_function_are_refused(tmp_path):
    name = "l.0.mlp.c_proj"
    scales = {"l.0.mlp.act.scales": np.ones(K, np.float32)}
    catalogue = catalogue_of(tmp_path, AWQ, {name: awq(name, N, K)}, plain=scales)
    with pytest.raises(CheckpointError, match=r'act\.scales" is part of the weight of'):
        catalogue.intake(name, weight_only=False)


def test_a_float_checkpoint_is_refused(tiny):
    with pytest.raises(CheckpointError, match="has no quantized module"):
        Catalogue(tiny("llama"), str, pytest.fail)


def test_a_loader_shows_which_numbers_it_keeps():
    def second_half_after_another_part(parameter, numbers):
        parameter.data[3:5] = numbers[2:]

    assert _intake.kept_numbers(second_half_after_another_part, 4, [6]) == [2, 3]
    assert _intake.as_range([2, 3], 2, MODULE) == range(2, 4)
    for numbers in ([], [2], [2, 4]):
        with pytest.raises(CheckpointError, match="must be a run of 2"):
            _intake.as_range(numbers, 2, MODULE)


@pytest.mark.parametrize("settings", [{"weightonly": True}, {"weight_only": 1}, {"math": "x"}, []])
def test_bad_options_are_refused(settings):
    with pytest.raises(InvalidArgument, match=r"weight_only|math"):
        Options.parse(settings)


def test_the_entry_point_imports_neither_torch_nor_vllm():
    code = "import sys, narrowgauge.vllm; assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
