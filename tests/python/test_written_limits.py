"""`quantize` warns about transformers if and only if that fails to load our weights and run."""

import functools
import warnings

import pytest
import torch
import transformers

import checkpoints
import mixture_families
import narrowgauge
import oracles
from quantizing import SAMPLES, add_text, calibration, dequantize, quantize

TOKENS = SAMPLES[0]
SMALL = {"num_hidden_layers": 2, "num_experts_per_tok": 2}
WHOLE_BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 128, "num_key_value_heads": 4}
MODELS = {
    **{name: mixture_families.CONFIGS[name] | SMALL for name in mixture_families.MAIN},
    # In groups of 32 and of 64, with several in every row.
    "qwen3-uneven": mixture_families.CONFIGS["qwen3"] | SMALL | {"moe_intermediate_size": 192},
    "qwen3-blocks": mixture_families.CONFIGS["qwen3"] | SMALL | WHOLE_BLOCKS,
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


def assert_loads_as(folder, expected):
    decoded = load(folder).state_dict()
    for name, values in expected.state_dict().items():
        assert torch.equal(decoded[name], values.to(decoded[name].dtype)), name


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
        ("qwen3-uneven", "--scheme=w4a16", "one group size"),
        ("qwen3", f"{INT4} --skip=down_proj", "finds float experts only"),
        ("qwen3", f"{FP8} --skip=experts.3", "finds float experts only"),
        ("qwen3", "--scheme=none --kv-cache=fp8", "to have quantized weights"),
        ("mixtral float16", MXFP4, "`narrowgauge dequantize` makes one that it does run"),
    ],
)
def test_with_a_warning_it_fails(source, tmp_path, model, flags, reason):
    _, (warning,), plain = written(source(model), tmp_path / "out", flags)
    assert reason in warning
    with pytest.raises((AssertionError, IndexError, RuntimeError)):
        assert_loads_as(tmp_path / "out", plain)


@pytest.mark.parametrize(
    ("model", "scheme"),
    [("llama float16", "nvfp4"), ("llama float32", "mxfp8"), ("qwen3 float16", "mxfp4")],
)
def test_block_formats_run_only_in_bfloat16(source, tmp_path, model, scheme):
    _, (warning,), _ = written(source(model), tmp_path / "out", f"--scheme={scheme} --weight-only")
    assert "dtype=torch.bfloat16" in warning
    with pytest.raises(RuntimeError, match="dtype"):
        load(tmp_path / "out")
    load(tmp_path / "out", torch.bfloat16)
