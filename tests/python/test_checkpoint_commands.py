"""`dequantize`, and `inspect` on quantized folders."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import oracles
import stored
from narrowgauge import CheckpointError, InvalidArgument, _core
from stored import FP8, GPTQ, INT4, Integers, compressed_config, modelopt_config
from test_commands import assert_one_message, report


def gptq(_, n, k):
    return stored.gptq(Integers.random(n, k, act_order=True)) if n % 8 == k % 8 == 0 else None


@pytest.fixture
def quantized(tiny, tmp_path):
    return stored.write_twins(tiny("llama"), tmp_path, GPTQ, gptq)[0]


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def dequantize(source, output, **settings):
    options = _core.PlainOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return _core.write_plain_checkpoint(source, output, options)


@pytest.mark.parametrize(("model", "dtype"), [("llama", "bfloat16"), ("gpt2", "float32")])
def test_dequantize_writes_what_transformers_loads(command, tiny, tmp_path, model, dtype):
    source, twin = stored.write_twins(tiny(model), tmp_path, GPTQ, gptq)
    for name in ("tokenizer.json", "chat_template.jinja", "quantize_config.json", "old.bin"):
        (source / name).write_text("{}")
    output = tmp_path / "new" / "plain"
    result = command("dequantize", source, "-o", output, f"--dtype={dtype}")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr

    files = {path.name for path in output.iterdir()}
    assert files == {"config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"}
    assert list(output.parent.iterdir()) == [output]
    assert "quantization_config" not in json.loads((output / "config.json").read_text())
    actual, expected = oracles.load(output, "auto"), oracles.load(twin, getattr(torch, dtype))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_dequantize_replaces_nothing(command, quantized, tmp_path):
    (tmp_path / "link").symlink_to(quantized)
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    before = contents(tmp_path)
    assert_one_message(command("dequantize", quantized, "-o", quantized), "is the source")
    for output in ("dangling", "twin", "twin/config.json"):
        with pytest.raises(InvalidArgument, match="already exists"):
            dequantize(quantized, tmp_path / output)
    for output in ("link", "link/plain", "."):
        with pytest.raises(InvalidArgument, match="the source is never written to"):
            dequantize(quantized, tmp_path / output, force=True)
    assert contents(tmp_path) == before


def test_force_replaces_an_output(command, quantized, tmp_path):
    (tmp_path / "twin" / "stale.json").write_text("{}")
    result = command("dequantize", quantized, "-o", tmp_path / "twin", "--force")
    assert result.returncode == 0, result.stderr
    dequantize(quantized, tmp_path / "fresh")
    assert contents(tmp_path / "twin") == contents(tmp_path / "fresh")


def test_the_config_keeps_its_values(quantized, tmp_path):
    path = quantized / "config.json"
    extra = {"limits": [0.0, float("inf"), -float("inf"), 1e-5], "é\n": {"a": [], "b": 2**63}}
    config = json.loads(path.read_text()) | extra
    path.write_text(json.dumps(config), encoding="utf-8-sig")
    dequantize(quantized, tmp_path / "output")
    del config["quantization_config"]
    assert json.loads((tmp_path / "output" / "config.json").read_text()) == config | {
        "dtype": "float32"
    }


def test_a_failure_leaves_nothing(tmp_path):
    weight = Integers.random(32, 32)
    weight.scales[:] = 60000
    source = stored.write(tmp_path / "source", GPTQ, {"layer": stored.gptq(weight)})
    with pytest.raises(CheckpointError, match=r'layer\.qweight" .* too large for float16'):
        dequantize(source, tmp_path / "output", dtype="float16")
    assert list(tmp_path.iterdir()) == [source]


def test_a_kill_leaves_no_model(quantized, tmp_path):
    script = """
import os, pathlib, signal, sys
from narrowgauge import _core
options = _core.PlainOptions()
options.progress = lambda done, total: done == total and os.kill(os.getpid(), signal.SIGKILL)
_core.write_plain_checkpoint(*map(pathlib.Path, sys.argv[1:]), options)
"""
    output = tmp_path / "new" / "output"
    result = subprocess.run([sys.executable, "-c", script, quantized, output], timeout=300)
    assert result.returncode == -signal.SIGKILL
    assert [path.name for path in contents(output.parent)] == ["model.safetensors"]
    assert not output.exists()
    dequantize(quantized, output)
    assert (output / "config.json").exists()


def test_dequantize_keeps_other_tensors_and_drops_cache_scales(tmp_path):
    plain = {"mask": np.ones(3, bool), "position_ids": np.arange(5), "norm.weight": np.float16([2])}
    others = {**plain, "attn.k_scale": np.float32(1), "attn.v_scale": np.float32(1)}
    source = stored.write(tmp_path, FP8, {"layer": stored.fp8(8, 8)}, plain=others)
    tensors, _ = stored.dequantized(source)
    del tensors["layer.weight"]
    np.testing.assert_equal(tensors, plain)


def test_dequantize_rounds_long_tensors_of_float64(tmp_path):
    doubles = np.random.default_rng(0).normal(size=(5, 1_000_003))
    source = stored.write(tmp_path, FP8, {"layer": stored.fp8(8, 8)}, plain={"table": doubles})
    tensors, _ = stored.dequantized(source)
    np.testing.assert_array_equal(tensors["table"], doubles.astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["layer.weight_zero_point", "mlp.act.scales"])
def test_dequantize_warns_of_a_tensor_that_it_does_not_apply(tmp_path, name):
    plain = {name: np.ones(8, np.float32), "layer.bias": np.ones(8, np.float32)}
    source = stored.write(tmp_path, FP8, {"layer": stored.fp8(8, 8)}, plain=plain)
    tensors, (warning,) = stored.dequantized(source)
    assert f'"{name}" is copied but not applied' in warning
    assert "more" not in warning
    assert name in tensors


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int16])
def test_dequantize_refuses_codes_that_it_cannot_read(tmp_path, dtype):
    stack = {"experts.gate_up_proj": torch.zeros(2, 8, 8).to(dtype)}
    with pytest.raises(CheckpointError, match=r'experts\.gate_up_proj" is .* seems quantized'):
        stored.dequantized(stored.write(tmp_path, FP8, {}, plain=stack))


def test_inspect_shows_what_is_stored(command, quantized):
    found = report(command("inspect", quantized, "--device=cpu", "--json"))
    assert (found["quantization"]["method"], found["obstacles"]) == ("gptq", [])
    assert found["projections"][0]["scheme"] == "w4a16 (group 32, float16 scales, zero points)"


def test_inspect_describes_an_architecture_that_cannot_run(command, tmp_path):
    cache = {"num_bits": 8, "type": "float"}
    quantization = compressed_config(INT4, ignore=["lm_head"], kv_cache_scheme=cache)
    config = {"model_type": "novel", "text_config": {"quantization_config": quantization}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = command("inspect", tmp_path)
    assert result.returncode == 0, result.stderr
    for text in (
        "compressed-tensors",
        "int4 in groups of 32",
        "lm_head",
        "fp8",
        '"novel"',
        "neither model.safetensors",
        "narrowgauge.transformers",
    ):
        assert text in result.stdout


def test_an_index_without_its_shards_is_only_an_obstacle(folder):
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"lm_head.weight": "model-1-of-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "none of the files" in _core.describe_checkpoint(folder).weights_obstacle


def test_a_side_file_alone_is_described(tmp_path):
    layers = {"a": "FP8", "b.experts": "W4A16_NVFP4", "c": "FP8"}
    settings = modelopt_config(
        "MIXED_PRECISION",
        quantized_layers={name: {"quant_algo": algo} for name, algo in layers.items()},
    )
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    found = _core.describe_checkpoint(tmp_path)
    formats = {each.scheme.name: each.modules for each in found.quantization.formats}
    assert formats == {"w8a8-fp8-tensor": ["a", "c"], "nvfp4 (weight-only)": ["b.experts"]}
    assert "no config.json" in found.architecture_obstacle


def described_with(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return _core.describe_checkpoint(folder)


def test_a_quantization_that_is_refused_is_an_error(folder):
    with pytest.raises(CheckpointError, match="bitsandbytes"):
        described_with(folder, {"quantization_config": {"quant_method": "bitsandbytes"}})


def test_a_refused_setting_of_a_known_family_is_only_an_obstacle(folder):
    quantization = compressed_config(INT4)
    found = described_with(folder, {"hidden_act": "novel", "quantization_config": quantization})
    assert "hidden_act" in found.architecture_obstacle
    assert found.quantization.method == "compressed-tensors"
