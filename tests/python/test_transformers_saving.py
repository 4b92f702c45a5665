"""`save_pretrained` of the transformers adapter's models."""

import json

import pytest
import torch
import transformers

import adapting
import narrowgauge.torch
import quantizing
import stored
import test_mixture_checkpoints as mixtures
from adapting import TOKENS, assert_close, load, load_plain, logits
from narrowgauge import InvalidArgument

family = adapting.family
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_reloads(model, folder, **options):
    assert torch.equal(logits(load(folder, **options)), logits(model))


def assert_same_tensors(folder, expected):
    torch.testing.assert_close(
        quantizing.tensors_in(folder), quantizing.tensors_in(expected), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["gpt2", "gpt-neox", "moe-mixtral", "moe-gpt-oss"])
def test_floats_are_saved_as_they_came(family, name, tmp_path):
    load(family(name)).save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, family(name))
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("olmo2", {"scheme": "w4a16"}),
        ("gpt-neox", {"scheme": "w8a16"}),
        ("llama-tied", {"scheme": "w4a16", "head_scheme": "w8a16"}),
        ("moe-mixtral", {"scheme": "w4a16"}),
        ("moe-mixtral", {"head_scheme": "w8a16"}),
    ],
)
def test_plain_transformers_loads_the_result(family, name, options, tmp_path):
    model = load(family(name), **options)
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    assert_reloads(model, tmp_path)
    assert_close(logits(model), logits(load_plain(tmp_path)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-neox", "llama-tied", "moe-mixtral", "moe-gpt-oss"])
def test_a_gpu_saves_what_the_cpu_does(family, name, tmp_path):
    for device in ("cpu", "cuda"):
        model = load(family(name), "w4a16", head_scheme="w8a16", device_map=device)
        model.save_pretrained(tmp_path / device)
    assert_same_tensors(tmp_path / "cuda", tmp_path / "cpu")


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("gpt2", "w4a16"),
        ("moe-gpt-oss", "mxfp4"),
        ("moe-mixtral", "w8a8-fp8"),
    ],
)
def test_it_is_what_quantize_writes(family, name, scheme, tmp_path):
    saved, written = tmp_path / "saved", tmp_path / "written"
    model = load(family(name), scheme)
    model.save_pretrained(saved)
    assert_reloads(model, saved)
    quantizing.quantize(family(name), written, "--scheme", scheme, "--method", "rtn", "--no-clip")
    assert_same_tensors(saved, written)
    tokens = TOKENS[0].tolist()
    ours, its = (narrowgauge.load(each, device="cpu").logits(tokens) for each in (saved, written))
    assert (ours == its).all()


def test_experts_get_one_group_size_as_from_quantize(family, tmp_path):
    saved, written = tmp_path / "saved", tmp_path / "written"
    with pytest.warns(UserWarning, match=r"modules of 64 and 96 inputs get w4a16 \(group 32"):
        load(family("moe-qwen3"), "w4a16").save_pretrained(saved)
    quantizing.quantize(family("moe-qwen3"), written, "--scheme=w4a16", "--method=rtn", "--no-clip")
    assert_same_tensors(saved, written)


def test_two_levels_of_scales_are_saved_in_the_layout_of_qserve(family, tmp_path):
    model = load(family("moe-qwen3"), "w4a8-int8")
    model.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.6.up_proj.s2_scales" in quantizing.tensors_in(tmp_path)
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize("producer", ["awq", "gptq-dynamic", "fp8-blocks"])
def test_a_producers_codes_are_saved_exactly(family, producer, tmp_path):
    def wanted(name):
        return mixtures.is_linear(name) and ".experts.1." not in name

    folder, _ = stored.write_twins(
        family("moe-qwen3"), tmp_path, *mixtures.FORMATS[producer], wanted
    )
    model = load(folder)
    model.save_pretrained(folder)
    assert_reloads(model, folder)


@pytest.mark.parametrize(
    ("name", "cause"), [("granite-moe", "family's experts"), ("gpt2", "Conv1D")]
)
def test_it_says_when_plain_transformers_will_not_load_the_result(family, name, cause, tmp_path):
    model = load(family(name), "w8a16")
    with pytest.warns(UserWarning, match=f"transformers will not load .*{cause}"):
        model.save_pretrained(tmp_path)
    assert_reloads(model, tmp_path)


def test_stacks_of_shared_experts_keep_their_names(family, tmp_path):
    model = load(family("inkling"), "w8a16")
    model.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.shared_experts.down_proj" in quantizing.tensors_in(tmp_path)
    assert_reloads(model, tmp_path)


def test_the_runtime_loads_float_experts_beside_a_quantized_head(family, tmp_path):
    model = load(family("moe-mixtral"), head_scheme="w8a16")
    model.save_pretrained(tmp_path)
    assert_close(
        narrowgauge.load(tmp_path, device="cpu").logits(TOKENS[0].tolist()), logits(model)[0]
    )


def test_an_inner_model_is_saved_too(family, tmp_path):
    model = load(family("llama"), "w8a16")
    model.model.save_pretrained(tmp_path)
    inner = load(tmp_path)
    assert type(inner) is transformers.LlamaModel
    assert torch.equal(inner(TOKENS)[0], model.model(TOKENS)[0])


def assert_refused(model, folder, message):
    before = quantizing.files_in(folder)
    with pytest.raises(InvalidArgument, match=message):
        model.save_pretrained(folder)
    assert quantizing.files_in(folder) == before


def test_what_no_layout_holds_is_refused_before_any_file_changes(family, tmp_path):
    source = family("olmo2")
    folder, _ = stored.write_twins(source, tmp_path, *mixtures.FORMATS["gptq-act-order"])
    assert_refused(load(folder), folder, "_proj has act-order")
    assert_refused(load(source, "nvfp4"), folder, "need a calibrated scale")

    swapped = load(family("llama-tied"))
    narrowgauge.torch.quantize_(swapped, "w8a16")
    assert_refused(swapped, folder, "lm_head was replaced after loading")
