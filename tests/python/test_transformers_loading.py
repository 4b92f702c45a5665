"""Tiny models through the transformers adapter."""

import copy
import json
import shutil
import sys
import weakref

import pytest
import torch
import transformers

import adapting
import narrowgauge.torch
import narrowgauge.transformers
import oracles
import quantizing
import stored
import test_mixture_checkpoints as mixtures
from adapting import DEVICES, TOKENS, assert_close, layers_of, load, load_plain, logits
from narrowgauge import CheckpointError, InvalidArgument
from narrowgauge.transformers import _checkpoint
from test_quantized_models import gptq

family = adapting.family
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DOWN = "model.layers.1.mlp.down_proj"


def assert_same_model(folder, twin, **options):
    model, report = load(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    assert_close(logits(model), logits(load_plain(twin)))
    return model


def is_in_block(name):
    return ".layers." in name and name.endswith("_proj")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    ["llama-tied", "gpt2", "gemma2", "gemma3-multimodal", "granite-moe", *quantizing.MIXTURES],
)
def test_floats_run_on_our_layers(family, name, device):
    model = assert_same_model(family(name), family(name), device_map=device)
    assert type(model) is type(load_plain(family(name)))
    assert model.config.get_text_config()._attn_implementation == "narrowgauge"
    left = layers_of(model, torch.nn.Linear | transformers.Conv1D)
    assert all(each.endswith(("lm_head", "gate", "out_proj")) for each in left), left
    assert bool(layers_of(model, narrowgauge.torch.Moe)) == ("moe" in name)
    assert not any(each.ndim == 3 for key, each in model.named_parameters() if "experts" in key)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("producer", mixtures.FORMATS)
def test_a_family_that_the_runtime_lacks_keeps_its_codes(family, producer, device, tmp_path):
    source = family("olmo2")
    folder, twin = stored.write_twins(source, tmp_path, *mixtures.FORMATS[producer], is_in_block)
    with pytest.raises(CheckpointError, match="olmo2"):
        narrowgauge.load(folder, device="cpu")
    model = assert_same_model(folder, twin, weight_only=True, device_map=device)
    assert [bool(each.scheme.weights) for each in layers_of(model).values()] == [True] * 14 + [
        False
    ]


def test_no_package_of_a_producer_is_imported(family, tmp_path):
    producer = mixtures.FORMATS["compressed-tensors"]
    folder, _ = stored.write_twins(family("olmo2"), tmp_path, *producer, is_in_block)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
            patch.setitem(sys.modules, name, None)
        patch.setitem(sys.modules, "compressed_tensors", None)
        model = load(folder)
        model.save_pretrained(tmp_path / "saved")
        assert model.generate(TOKENS, max_new_tokens=2).shape == (2, 32)


def test_a_conv1d_keeps_its_codes(family, tmp_path):
    assert_same_model(*stored.write_twins(family("gpt2"), tmp_path, stored.GPTQ, gptq))


@pytest.mark.parametrize("producer", ["gptq-dynamic", "gptq-act-order", "modelopt", "fp8-blocks"])
def test_experts_that_are_a_module_each(family, producer, tmp_path):
    source, format_ = family("moe-mixtral"), mixtures.FORMATS[producer]
    twins = stored.write_twins(source, tmp_path, *format_, mixtures.is_linear)
    assert_same_model(*twins, weight_only=True)


def test_some_experts_may_be_floats(family, tmp_path):
    def wanted(name):
        return mixtures.is_linear(name) and ".experts.1." not in name

    twins = stored.write_twins(family("moe-qwen3"), tmp_path, stored.GPTQ, gptq, wanted)
    model = assert_same_model(*twins)
    experts = model.model.layers[0].mlp.experts.experts()
    assert [bool(each.scheme.weights) for each in experts.down[:3]] == [True, False, True]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "quantization", "make"),
    [
        ("moe-qwen3", mixtures.FP8_BLOCKS, mixtures.fp8_stack),
        ("moe-gpt-oss", mixtures.MXFP4, mixtures.mxfp4_stack),
    ],
)
def test_quantized_stacks(family, name, quantization, make, device, tmp_path):
    source = family(name, save_original_format=False)
    twins = mixtures.quantized_stacks(source, tmp_path, quantization, make)
    model = assert_same_model(*twins, weight_only=True, device_map=device)
    assert model.model.layers[0].mlp.experts.experts().gate[0].scheme.weights


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt2", ["--scheme", "w4a16"]),
        ("llama-tied", ["--scheme", "w8a16", "--head-scheme", "w8a16"]),
        ("moe-gpt-oss", ["--scheme", "mxfp4", "--weight-only"]),
        ("moe-gpt-oss", ["--scheme", "mxfp4", "--weight-only", "--skip", "self_attn"]),
        ("moe-mixtral", ["--scheme", "w8a8-int8"]),
        ("moe-mixtral", ["--scheme", "w8a16", "--skip", "layers.0"]),
        ("moe-qwen3", ["--scheme", "w4a8-int8", "--group-size", "32"]),
        ("moe-deepseek-v3", ["--scheme", "nvfp4", "--weight-only"]),
    ],
)
def test_what_quantize_writes_loads(family, name, flags, tmp_path):
    quantizing.quantize(family(name), tmp_path / "quantized", *flags, "--method", "rtn")
    quantizing.dequantize(tmp_path / "quantized", tmp_path / "plain")
    actual = logits(load(tmp_path / "quantized", weight_only=True))
    runtime = narrowgauge.load(tmp_path / "plain", device="cpu")
    assert_close(actual[0], runtime.logits(TOKENS[0].tolist()))


def test_activations_are_quantized_as_the_checkpoint_says(family, tmp_path):
    quantizing.quantize(family("llama"), tmp_path / "quantized", "--scheme", "w8a8-fp8")
    actual = logits(load(tmp_path / "quantized"), TOKENS[:1, :1])[0]
    token = TOKENS[0, :1].tolist()
    assert_close(actual, narrowgauge.load(tmp_path / "quantized", device="cpu").logits(token))
    exact = logits(load(tmp_path / "quantized", weight_only=True), TOKENS[:1, :1])[0]
    assert oracles.relative_error(actual, exact) > 1e-3


def test_a_scheme_takes_the_blocks_and_spares_the_head_and_routers(family):
    model = load(family("moe-qwen2"), "w4a16", group_size=32)
    floats = [name for name, each in layers_of(model).items() if not each.scheme.weights]
    assert floats == ["lm_head"]
    assert type(model.model.layers[0].mlp.shared_expert_gate) is torch.nn.Linear

    plain = with_rounded_experts(load_plain(family("moe-qwen2")), model)
    assert_close(logits(model), logits(adapting.with_values_of(model, plain)))


def with_rounded_experts(plain, ours):
    for name, layer in layers_of(ours, narrowgauge.torch.Moe).items():
        scheme = layer.experts().down[0].scheme
        assert scheme.weights.element == "int4"
        for stack in plain.get_submodule(name).parameters():
            for matrix in stack.data:
                matrix.copy_(torch.from_numpy(narrowgauge.quantize(matrix, scheme).dequantize()))
    return plain


def test_a_tied_head_is_one_copy_unless_it_gets_a_scheme(family):
    tied = load(family("llama-tied"))
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    untied = load(family("llama-tied"), head_scheme="w8a16")
    assert not untied.config.tie_word_embeddings
    assert torch.equal(untied.model.embed_tokens.weight, tied.lm_head.weight)
    assert untied.lm_head.scheme.weights.element == "int8"


def test_a_tied_table_may_be_stored_only_as_the_quantized_head(family, tmp_path):
    head = gptq("head", 208, 96)
    config = json.loads((family("llama-tied") / "config.json").read_text()) | {"vocab_size": 208}
    rest = stored.tensors_in(family("llama-tied"))
    del rest["model.embed_tokens.weight"]
    model = load(stored.write(tmp_path, stored.GPTQ, {"lm_head": head}, config, rest))
    assert torch.equal(model.model.embed_tokens.weight, torch.from_numpy(head.values))
    assert model.lm_head.scheme.weights.element == "int4"


def test_the_caller_may_name_a_class_with_another_prefix(family, tmp_path):
    folder, twin = stored.write_twins(family("llama"), tmp_path, stored.GPTQ, gptq)
    model = load(folder, model_class=transformers.AutoModel)
    assert type(model) is transformers.LlamaModel
    expected = load_plain(twin, transformers.AutoModel)(TOKENS).last_hidden_state
    assert_close(model(TOKENS).last_hidden_state, expected)


def test_a_fused_weight_that_transformers_splits(tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 211}
    config = transformers.NomicBertConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    transformers.NomicBertModel(config).save_pretrained(tmp_path / "source")
    folder, twin = stored.write_twins(
        tmp_path / "source", tmp_path, stored.GPTQ, gptq, lambda name: name.endswith("Wqkv")
    )
    model = load(folder)
    assert sum(bool(each.scheme.weights) for each in layers_of(model).values()) == 3
    assert_close(model(TOKENS).last_hidden_state, load_plain(twin)(TOKENS).last_hidden_state)
    model.save_pretrained(tmp_path / "saved")
    assert any(
        name.endswith("Wqkv.weight_packed") for name in stored.tensors_in(tmp_path / "saved")
    )
    assert torch.equal(load(tmp_path / "saved")(TOKENS)[0], model(TOKENS)[0])


def test_weights_that_the_model_reads_itself_are_decoded(family, tmp_path):
    twins = stored.write_twins(family("mamba"), tmp_path, stored.GPTQ, gptq, is_in_block)
    with pytest.warns(UserWarning, match=r"decoded to floats: .*dt_proj"):
        assert_same_model(*twins)


def test_weights_that_the_model_changes_in_a_loop_stay_its_own(family):
    model = assert_same_model(family("rwkv"), family("rwkv"), attn_implementation="eager")
    assert "rwkv.blocks.1.attention.key" in layers_of(model)


def test_a_decoder_that_does_not_call_itself_causal_still_is(tmp_path):
    torch.manual_seed(0)
    config = transformers.UMT5Config(vocab_size=211, d_model=64, d_ff=64, d_kv=16, num_layers=1)
    transformers.UMT5ForConditionalGeneration(config).save_pretrained(tmp_path)
    actual, expected = (
        logits(model, decoder_input_ids=TOKENS) for model in (load(tmp_path), load_plain(tmp_path))
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("asked", [None, "narrowgauge"])
def test_a_family_with_attention_of_its_own_says_so(family, asked):
    with pytest.warns(UserWarning, match="mpt keeps the attention of transformers"):
        model = assert_same_model(family("mpt"), family("mpt"), attn_implementation=asked)
    assert len(layers_of(model)) == 8


def test_falcons_own_class_of_linear_modules_is_replaced(family):
    model = assert_same_model(family("falcon"), family("falcon"), attn_implementation="eager")
    assert len(layers_of(model)) == 8


def test_heads_that_are_too_wide_keep_the_attention_of_transformers(family):
    folder = family("olmo2-heads-of-272")
    with pytest.warns(UserWarning, match="heads of more than 256 channels"):
        assert_same_model(folder, folder)


def test_a_config_that_asks_for_attention_weights_gets_them(tiny):
    with pytest.warns(UserWarning, match="asks for output_attentions"):
        model = load(tiny("llama"), output_attentions=True)
    expected = load_plain(tiny("llama"))(TOKENS, output_attentions=True).attentions
    assert_close(torch.stack(model(TOKENS).attentions), torch.stack(expected))


def test_an_adapter_beside_the_weights_is_not_dropped_silently(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter is not applied"):
        load(folder)


def test_warnings_of_the_readers_and_about_schemes_arrive(family, tmp_path):
    config = {**stored.GPTQ, "group_size": 8}
    folder, _ = stored.write_twins(
        family("llama"), tmp_path, config, lambda *module: gptq(*module, group_size=8)
    )
    with pytest.warns(UserWarning, match="groups of 8 inputs are padded"):
        load(folder)
    with pytest.warns(UserWarning, match="padded|requantized|whole groups") as caught:
        load(folder, "w4a16")
    messages = " ".join(str(each.message) for each in caught)
    assert "requantized to w4a16" in messages
    assert "modules of 96 inputs get w4a16 (group 32" in messages


def test_float_weights_are_let_go_as_they_are_packed(family, monkeypatch):
    read, storages, held = _checkpoint._PlainEntry.to, weakref.WeakSet(), []

    def watched(entry, **options):
        tensor = read(entry, **options)
        if tensor.ndim == 2 and "_proj" in entry._stored.name:
            storages.add(tensor.untyped_storage())
            held.append(len(storages))
        return tensor

    monkeypatch.setattr(_checkpoint._PlainEntry, "to", watched)
    load(family("llama-biases"), "w8a16")
    assert len(held) == 14
    # transformers still holds the one before in a variable.
    assert max(held) <= 2


def test_limits_on_scales_that_are_not_applied_draw_a_warning(family, tmp_path):
    def make(_, n, k):
        return stored.fp8(n, k, (1, k))

    folder, _ = stored.write_twins(family("llama"), tmp_path, {"quant_method": "fbgemm_fp8"}, make)
    with pytest.warns(UserWarning, match="without the checkpoint's upper bound"):
        load(folder)


def test_a_copy_needs_neither_the_original_nor_the_files(folder):
    model = load(folder, "w8a16")
    shutil.rmtree(folder)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_settings_of_the_config_and_of_generation_are_honoured(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    model = load(folder, rms_norm_eps=0.5, attn_implementation="sdpa", dtype="bfloat16")
    assert (model.config.rms_norm_eps, model.config._attn_implementation) == (0.5, "sdpa")
    assert logits(model).dtype == torch.bfloat16
    assert model.generate(TOKENS).shape == (2, 33)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trust_remote_code": True}, "no code from a checkpoint"),
        ({"use_safetensors": False}, "no pickle"),
        ({"device_map": {"model": "cpu", "lm_head": 0}}, "one device"),
        ({"scheme": "w5a16"}, "w5a16"),
        ({"group_size": 32}, "needs a scheme"),
        ({"model_class": int}, "model_class must be"),
        ({"head_scheme": "w8a16", "model_class": transformers.AutoModel}, "LlamaModel lacks"),
    ],
)
def test_bad_arguments_are_refused(tiny, options, message):
    with pytest.raises(InvalidArgument, match=message):
        load(tiny("llama"), **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}.weight": None}, f"lacks {DOWN}.weight"),
        ({f"{DOWN}.weight": torch.ones(96, 8)}, r"\[96, 8\], but config.json implies \[96, 200\]"),
        ({"model.norm.weight": torch.ones(1)}, r"norm.weight has shape \[1\]"),
        ({f"{DOWN}.weight": torch.full((96, 200), torch.nan)}, f"{DOWN}: .*finite"),
        ({f"{DOWN}.weight": torch.ones(96, 200, dtype=torch.int8)}, "seems quantized"),
    ],
)
def test_a_bad_tensor_is_named(tiny, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        load(mixtures.rewritten(tiny("llama"), tmp_path, lambda _: changes))


def test_a_missing_expert_is_an_error(family, tmp_path):
    def drop(tensors):
        return {name: None for name in tensors if "layers.1.mlp.experts.3." in name}

    with pytest.raises(CheckpointError, match=r"\[6, 96, 64\], but config.json implies \[7, "):
        load(mixtures.rewritten(family("moe-qwen3"), tmp_path, drop))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "no model of its own"),
        ({"architectures": ["pipeline"]}, "give a model_class"),
    ],
)
def test_code_that_a_config_names_is_never_run(folder, settings, message):
    (folder / "mine.py").write_text("raise SystemExit('it was run')")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_a_pickle_is_never_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="safetensors"):
        load(folder)
