"""What `quantize` writes, as transformers with compressed-tensors loads it."""

import json
import resource
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor

import checkpoints
import families
import mixture_families
import narrowgauge
import oracles
from producers.linear_experts import load_with_linear_experts
from quantizing import SAMPLES, add_text, calibration, dequantize, files_in, quantize, tensors_in
from test_commands import assert_one_message

# Sizes that every format's blocks divide, with no square matrix.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 32, "num_attention_heads": 4}
LLAMA = {**checkpoints.TINY["llama"], **SIZES}
SCHEMES = [name for name in oracles.SCHEMES if name not in ("none", "w4a8-int8")]
TOKENS = SAMPLES[0]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return add_text(checkpoints.write_random(folder, LLAMA, torch.bfloat16))


def load(folder, dtype):
    """Decoded, with every tensor in a place and every place filled."""
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(found.values()), found
    assert oracles.logits(model, TOKENS).isfinite().all()
    return model


def decoded_into(model, folder):
    """The steps that transformers takes, on a model whose modules the caller has changed."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = quantization.QuantizationConfig.model_validate(settings)
    quantization.apply_quantization_config(model, config)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    model.load_state_dict(tensors_in(folder))
    compressor.decompress_model(model)
    return model


def assert_decodes_as_we_do(folder, dtype):
    """Returns the model."""
    theirs = load(folder, dtype)
    assert_same_weights(theirs, folder, state_of)
    return theirs


def assert_same_weights(theirs, folder, load_plain):
    """Ours are rounded once, to the type that it decodes to."""
    plain = folder.with_name("plain")
    dequantize(folder, plain)
    decoded = theirs.state_dict()
    for name, values in load_plain(plain).items():
        assert torch.equal(decoded[name], values.to(decoded[name].dtype)), name


def state_of(folder):
    return mixture_families.load(folder).state_dict()


def assert_same_logits(model, folder):
    ours = narrowgauge.load(folder, device="cpu")
    assert oracles.relative_error(ours.logits(TOKENS), oracles.logits(model, TOKENS)) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_decodes_every_scheme(llama, tmp_path, scheme):
    flags = (*calibration(llama), "--method=rtn") if scheme == "nvfp4" else ()
    report = quantize(llama, tmp_path / "out", "--scheme", scheme, *flags)
    assert (report["layout"], report["warnings"]) == ("compressed-tensors", [])
    assert_decodes_as_we_do(tmp_path / "out", "auto")


@pytest.mark.parametrize(
    "flags",
    [
        "--scheme=w8a8-int8 --static-activations --kv-cache=int8",
        "--scheme=w8a8-fp8-tensor --static-activations --kv-cache=fp8",
        "--scheme=w4a8-int8 --group-size=0",
        "--scheme=w8a8-fp8-block --weight-only",
        "--scheme=nvfp4 --weight-only",
        "--scheme=w4a16 --override=self_attn=w8a8-fp8 --override=layers.1.mlp=mxfp4 --skip=o_proj",
    ],
)
def test_transformers_decodes_calibrated_and_mixed_formats(llama, tmp_path, flags):
    quantize(llama, tmp_path / "out", *flags.split(), *calibration(llama), "--method=rtn")
    assert_decodes_as_we_do(tmp_path / "out", "auto")


@pytest.mark.parametrize("name", ["qwen2-yarn", "phi3", "gemma3", "gemma3-multimodal"])
def test_transformers_finds_the_modules_of_each_family(tmp_path, name):
    source = families.write(tmp_path / "source", families.CONFIGS[name])
    flags = ("--scheme=w4a16", "--head-scheme=w8a16", "--skip=layers.1.self_attn")
    quantize(source, tmp_path / "out", *flags)
    assert_same_logits(assert_decodes_as_we_do(tmp_path / "out", torch.float32), tmp_path / "out")


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mixtral", "--scheme=w4a16 --group-size=32"),
        ("qwen2", "--scheme=w8a16"),
        ("qwen3", "--scheme=w8a8-fp8"),
        ("qwen3", "--scheme=mxfp4 --weight-only"),
        ("deepseek-v3", "--scheme=w4a16 --group-size=32 --override=self_attn=w8a8-fp8"),
    ],
)
def test_transformers_decodes_experts(tmp_path, name, flags, stacked):
    settings = mixture_families.CONFIGS[name]
    source = mixture_families.write(
        tmp_path / "source", settings, torch.bfloat16, save_original_format=not stacked
    )
    assert any(key.endswith("gate_up_proj") for key in tensors_in(source)) == stacked
    report = quantize(source, tmp_path / "out", *flags.split())
    assert not [each for each in report["warnings"] if "transformers" in each]
    assert_decodes_as_we_do(tmp_path / "out", "auto")


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("gpt-oss", "--scheme=mxfp4", "gpt-oss's quantized experts"),
        ("gpt-oss", "--scheme=w4a16 --skip=down_proj", "gpt-oss's quantized experts"),
        ("qwen3", "--scheme=w8a8-int8", "decodes experts only from"),
        ("qwen3", "--scheme=nvfp4 --weight-only", "decodes experts only from"),
        ("qwen3", "--scheme=w8a16 --override=layers.1.mlp=mxfp8", "one type of codes"),
    ],
)
def test_experts_that_transformers_cannot_stack_decode_as_modules(tmp_path, name, flags, reason):
    settings = mixture_families.CONFIGS[name]
    source = mixture_families.write(tmp_path / "source", settings, torch.bfloat16)
    report = quantize(source, tmp_path / "out", *flags.split())
    assert any("transformers" in each and reason in each for each in report["warnings"])
    model = decoded_into(load_with_linear_experts(source, torch.bfloat16), tmp_path / "out")
    assert_same_weights(
        model, tmp_path / "out", lambda plain: load_with_linear_experts(plain).state_dict()
    )


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8-fp8"])
def test_gpt2_decodes_once_its_convolutions_are_linear_modules(tmp_path, scheme):
    source = checkpoints.write_random(tmp_path / "source", checkpoints.TINY["gpt2-untied"])
    report = quantize(source, tmp_path / "out", "--scheme", scheme, "--weight-only")
    assert any("Conv1D" in each for each in report["warnings"])

    model = oracles.load(source)
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            model.set_submodule(name, torch.nn.Linear(*module.weight.shape))
    assert_same_logits(decoded_into(model, tmp_path / "out"), tmp_path / "out")


def test_a_full_disk_leaves_nothing_that_loads_and_a_run_that_resumes(llama, tmp_path, command):
    line = ("quantize", llama, "-o", tmp_path / "out", "--scheme=w4a16", "--device=cpu")
    line += ("--override=layers.1=w8a16",)
    before = files_in(llama)
    # The first block takes 210 kB, and the second 400.
    result = subprocess.run(
        [sys.executable, "-B", "-m", "narrowgauge", *map(str, line)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert_one_message(result, "cannot be written: File too large")
    assert files_in(llama) == before
    for folder in (tmp_path / "out", *filter(lambda path: path.is_dir(), tmp_path.rglob("*"))):
        with pytest.raises(narrowgauge.CheckpointError):
            narrowgauge.load(folder)
        with pytest.raises((OSError, ValueError)):
            oracles.load(folder)

    assert json.loads(command(*line, "--resume", "--json").stdout)["resumed_blocks"] == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    load(tmp_path / "out", "auto")
