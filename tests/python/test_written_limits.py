"""`quantize` warns about transformers if and only if that fails to load our weights and run.

The example that the warning names must then do both.
"""

import functools
import runpy
import warnings

import pytest
import torch
import transformers

import adapting
import checkpoints
import mixture_families
import narrowgauge
import oracles
import stored
import test_mixture_checkpoints as mixtures
from quantizing import SAMPLES, add_text, calibration, dequantize, quantize

EXAMPLE = adapting.ROOT / "examples/transformers_load.py"
TOKENS = SAMPLES[0]
SMALL = {"num_hidden_layers": 2, "num_experts_per_tok": 2}
WHOLE_BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 128, "num_key_value_heads": 4}
MODELS = {
    **{name: mixture_families.CONFIGS[name] | SMALL for name in mixture_families.MAIN},
    # Its hidden size takes groups of 32, and its experts' width would take 64.
    "qwen3-uneven": mixture_families.CONFIGS["qwen3"] | SMALL | {"moe_intermediate_size": 192},
    "qwen3-blocks": mixture_families.CONFIGS["qwen3"] | SMALL | WHOLE_BLOCKS,
    "qwen3-half-blocks": mixture_families.CONFIGS["qwen3"] | SMALL | {"hidden_size": 256},
    "gpt2": checkpoints.TINY["gpt2"] | {"n_embd": 96},
    "llama": checkpoints.TINY["llama"] | {"intermediate_size": 192},
}
INT4 = "--scheme=w4a16 --group-size=32"
FP8 = "--scheme=w8a8-fp8"
BLOCKS = "--scheme=w8a8-fp8-block"
MXFP4 = "--scheme=mxfp4 --weight-only"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Takes a model's name, then perhaps its type or "stacked"."""

    @functools.cache
    def write(description):
        name, *traits = description.split()
        dtype = next((each for each in traits if each != "stacked"), "bfloat16")
        folder = mixture_families.write(
            tmp_path_factory.mktemp(name),
            MODELS[name],
            getattr(torch, dtype),
            save_original_format="stacked" not in traits,
        )
        return add_text(folder)

    return write


def load(folder, dtype="auto"):
    """As a user would. Raises unless every weight has a place, and the model runs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        assert oracles.logits(model, TOKENS).isfinite().all()
    # It never quantizes the inputs of experts.
    assert all(name.endswith(".input_scale") for name in found.pop("unexpected_keys"))
    assert not any(found.values()), found
    return model


def assert_same_weights(model, expected, rounded=None):
    """`rounded` is a type that it may have decoded to before it took its own."""
    decoded = model.state_dict()
    for name, values in expected.state_dict().items():
        actual = decoded[name]
        kinds = (actual.dtype, rounded or actual.dtype)
        assert any(torch.equal(actual, values.to(kind).to(actual.dtype)) for kind in kinds), name


def assert_loads_as(folder, expected):
    assert_same_weights(load(folder), expected)


def assert_only_the_example_loads(folder, expected, warning, rounded=None):
    with pytest.raises((AssertionError, IndexError, RuntimeError)):
        assert_loads_as(folder, expected)
    assert f"examples/{EXAMPLE.name}" in warning
    model = runpy.run_path(str(EXAMPLE))["load"](folder)
    assert model.dtype == transformers.AutoConfig.from_pretrained(folder).dtype
    assert oracles.logits(model, TOKENS).isfinite().all()
    # A router may be widened to float32 once it is decoded.
    assert_same_weights(model, expected, rounded or model.dtype)


def written(source, folder, flags):
    """The report, its warnings about transformers, and the dequantized model, which must load."""
    report = quantize(source, folder, *calibration(source), "--method=rtn", *flags.split())
    dequantize(folder, folder.with_name("plain"))
    plain = load(folder.with_name("plain"))
    ours = narrowgauge.load(folder, device="cpu", dtype="float32", weight_only=True)
    assert oracles.relative_error(ours.logits(TOKENS), oracles.logits(plain, TOKENS)) < 2e-5
    return report, [each for each in report["warnings"] if "transformers" in each], plain


@pytest.mark.parametrize(
    ("model", "flags", "layout"),
    [
        ("gpt-oss", f"{MXFP4} --skip=self_attn", "mxfp4"),
        ("gpt-oss float16", f"{MXFP4} --skip=self_attn --skip=layers.1 --method=awq", "mxfp4"),
        ("gpt-oss", f"{INT4} --skip=experts --method=awq", "compressed-tensors"),
        ("qwen3-blocks", BLOCKS, "fp8"),
        ("qwen3-blocks float16 stacked", f"{BLOCKS} --skip=layers.0", "fp8"),
        ("qwen3-blocks", f"{BLOCKS} --skip=experts", "compressed-tensors"),
        *[
            (model, flags, "compressed-tensors")
            for model, flags in [
                ("qwen3", "--scheme=w4a16"),
                ("qwen3-uneven", "--scheme=w4a16"),
                ("qwen3-uneven stacked", "--scheme=w4a16"),
                ("qwen3-half-blocks", BLOCKS),
                ("qwen3", f"{INT4} --skip=layers.0"),
                ("qwen3 stacked", f"{INT4} --skip=layers.0"),
                ("qwen3", f"{INT4} --override=self_attn=w8a8-fp8 --skip=layers.0.mlp"),
                ("qwen3", f"{INT4} --override=down_proj=w4a8-fp8"),
                ("qwen3", f"{FP8} --skip=layers.0"),
                ("qwen3", f"{FP8} --skip=down_proj"),
                ("qwen3", f"{FP8} --skip=experts --head-scheme=w8a16"),
                ("qwen3", f"{FP8} --override=down_proj=w8a8-fp8-tensor --static-activations"),
                ("qwen3 float32", f"{MXFP4} --skip=self_attn"),
                ("qwen2", f"{INT4} --skip=experts --override=shared_expert_gate=w8a16"),
                ("mixtral", f"{INT4} --skip=layers.1 --method=awq"),
                ("mixtral stacked", f"{INT4} --skip=experts --method=awq"),
                ("mixtral float16", FP8),
                ("deepseek-v2", "--scheme=nvfp4 --weight-only --skip=experts"),
                ("llama float16", FP8),
                ("llama", "--scheme=none --kv-cache=fp8"),
            ]
        ],
    ],
)
def test_without_a_warning_it_loads(source, tmp_path, model, flags, layout):
    report, said, plain = written(source(model), tmp_path / "out", flags)
    assert (report["layout"], said) == (layout, [])
    assert_loads_as(tmp_path / "out", plain)


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        ("gpt-oss", MXFP4, "gpt-oss's quantized experts"),
        ("gpt-oss", "--scheme=mxfp4 --skip=self_attn", "gpt-oss's quantized experts"),
        ("gpt-oss", f"{MXFP4} --skip=self_attn --skip=down_proj", "gpt-oss's quantized experts"),
        ("gpt-oss", f"{INT4} --skip=experts --override=router=w8a16", "a router"),
        ("qwen3", f"{INT4} --override=mlp.gate=w8a16", "a router"),
        ("mixtral", f"{INT4} --override=gate=w8a16", "a router"),
        ("deepseek-v3", f"{FP8} --override=mlp.gate=w8a8-fp8", "a router"),
        ("qwen3", "--scheme=w8a8-int8", "decodes experts only from"),
        ("qwen3", "--scheme=mxfp8", "decodes experts only from"),
        ("qwen3", "--scheme=nvfp4 --weight-only", "decodes experts only from"),
        ("qwen3-blocks", f"{BLOCKS} --weight-only", "decodes experts only from"),
        ("qwen3", f"{INT4} --override=down_proj=w8a16", "one type of codes"),
        ("qwen3-blocks", f"{INT4} --override=down_proj=w4a16:64", "one group size"),
        ("qwen3", f"{INT4} --skip=down_proj", "finds float experts only"),
        ("qwen3", f"{FP8} --skip=experts.3", "finds float experts only"),
        ("qwen3", "--scheme=none --kv-cache=fp8", "to have quantized weights"),
        ("qwen3", "--scheme=w8a8-int8 --static-activations --kv-cache=int8", "decodes experts"),
        ("mixtral", "--scheme=nvfp4 --skip=layers.0 --head-scheme=w8a16", "decodes experts"),
        ("gpt-oss", "--scheme=w8a8-fp8 --skip=layers.0 --kv-cache=fp8", "quantized experts"),
        ("gpt2", f"{INT4} --skip=attn.c_proj --head-scheme=w8a16", "Conv1D"),
        ("gpt2 float32", FP8, "Conv1D"),
        ("mixtral float16", MXFP4, "not the model's type"),
    ],
)
def test_with_a_warning_it_takes_the_example(source, tmp_path, model, flags, reason):
    _, (warning,), plain = written(source(model), tmp_path / "out", flags)
    assert reason in warning
    assert_only_the_example_loads(tmp_path / "out", plain, warning)


@pytest.mark.parametrize("scheme", oracles.SCHEMES[1:])
@pytest.mark.parametrize("model", ["gpt2", "mixtral", "qwen2", "deepseek-v3", "gpt-oss"])
def test_every_scheme_loads_one_way_or_the_other(source, tmp_path, model, scheme):
    # In groups it has QServe's layout.
    flags = f"--scheme={scheme}" + (" --group-size=0" if scheme == "w4a8-int8" else "")
    _, said, plain = written(source(model), tmp_path / "out", flags)
    if said:
        assert_only_the_example_loads(tmp_path / "out", plain, *said)
    else:
        assert_loads_as(tmp_path / "out", plain)


def test_the_example_takes_experts_with_zero_points(source, tmp_path):
    """Only `save_pretrained` writes those."""
    awq, _ = stored.write_twins(
        source("qwen3 float16"), tmp_path, *mixtures.FORMATS["awq"], mixtures.is_linear
    )
    with pytest.warns(UserWarning, match="decodes experts only from") as said:
        adapting.load(awq, dtype="auto").save_pretrained(tmp_path / "out")
    dequantize(tmp_path / "out", tmp_path / "decoded")
    assert_only_the_example_loads(
        tmp_path / "out", load(tmp_path / "decoded"), str(said[0].message)
    )


@pytest.mark.parametrize("flag", ["--skip=down_proj", "--override=down_proj=w8a16"])
def test_an_experts_groups_do_not_shrink_for_a_module_of_another_scheme(source, tmp_path, flag):
    folder = source("qwen3-half-blocks")
    report = quantize(folder, tmp_path, "--scheme=w4a16", "--skip=self_attn", flag)
    assert not [each for each in report["warnings"] if "whole groups" in each]


@pytest.mark.parametrize(
    ("model", "flags", "start"),
    # Qwen's tokenizer decodes without spaces.
    [("gpt-oss", "--scheme=mxfp4", "1 2 3 "), ("qwen3-blocks", BLOCKS, "123")],
)
def test_the_example_continues_a_prompt(source, tmp_path, monkeypatch, capsys, model, flags, start):
    quantize(source(model), tmp_path, flags)
    adapting.run_script(monkeypatch, EXAMPLE, tmp_path, "1 2 3")
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize(
    ("model", "scheme"),
    [("llama float16", "nvfp4"), ("llama float32", "mxfp8"), ("qwen3 float16", "mxfp4")],
)
def test_block_formats_run_by_themselves_only_in_bfloat16(source, tmp_path, model, scheme):
    flags = f"--scheme={scheme} --weight-only"
    _, (warning,), plain = written(source(model), tmp_path / "out", flags)
    assert "decodes MX and NVFP4 to bfloat16, which is not the model's type" in warning
    assert_only_the_example_loads(tmp_path / "out", plain, warning, rounded=torch.bfloat16)
    with pytest.raises(RuntimeError, match="dtype"):
        load(tmp_path / "out")
    load(tmp_path / "out", torch.bfloat16)
