"""Whole models with adapters that peft saved, against what peft makes of the same folders."""

import functools
import json
import re
import shutil
import warnings
import zlib

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import checkpoints
import families
import narrowgauge
import oracles
import stored
from narrowgauge import CheckpointError, _core, _options
from oracles import relative_error
from test_text import write_tokenizer

TOKENS = oracles.random_tokens(20, 211)
CONFIGS = checkpoints.TINY | families.CONFIGS
LAYER = "base_model.model.model.layers.1."
QUERY = LAYER + "self_attn.q_proj"

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:::peft"),
]


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return functools.cache(
        lambda name: families.write(tmp_path_factory.mktemp(name), CONFIGS[name])
    )


@pytest.fixture
def adapter(base, tmp_path):
    """Of the tiny Llama's queries and values, for a test to change."""
    return train(base("llama"), tmp_path / "adapter", target_modules=["q_proj", "v_proj"])


def train(base, folder, **settings):
    """Moves all that training would, so that nothing can be dropped unnoticed."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(families.load(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def with_peft(model, adapter):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return oracles.logits(peft.PeftModel.from_pretrained(model, adapter), TOKENS)


def load(base, adapter, **options):
    return narrowgauge.load(
        base, adapter=adapter, **{"device": "cpu", "dtype": "float32"} | options
    )


def check(base, adapter, **options):
    expected = with_peft(families.load(base), adapter)
    assert relative_error(load(base, adapter, **options).logits(TOKENS), expected) < 1e-5


def change_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(adapter, change):
    """`change` gives the tensors to add or replace, and None for those to drop."""
    path = adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors |= change(tensors)
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, path)


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize(
    "name",
    ["llama-biases", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3-multimodal", "gpt2"],
)
def test_every_family(base, tmp_path, name, dora, device):
    adapter = train(base(name), tmp_path, use_dora=dora, fan_in_fan_out=name == "gpt2")
    check(base(name), adapter, device=device)


SETTINGS = {
    "rslora": {"use_rslora": True},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"^model.layers.0.self_attn.k_proj": 7, "k_proj": 1, "mlp.(up|down)_.*": 9},
        "alpha_pattern": {r"layers\.1\..*": 2.5, "proj": 100, "o_proj": 11},
    },
    "endings": {"target_modules": ["self_attn.v_proj", "up_proj", "proj"], "use_dora": True},
    "regex": {"target_modules": r"(?:.*?(?:attn).*?[qo]_proj)|\bmodel\.layers\.[\d]{1,}\.mlp\.g.*"},
    "excluded": {"exclude_modules": ["0.mlp.gate_proj", "k_proj"]},
    "one-layer": {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": 0},
    "layers-and-a-full-name": {
        "target_modules": ["o_proj", "model.layers.0.mlp.up_proj"],
        "layers_to_transform": [1],
        "layers_pattern": ["h", "layers"],
    },
    "biases": {"bias": "all", "target_modules": ["q_proj", "down_proj"], "use_dora": True},
    "saved-modules": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["input_layernorm", "model.norm", "up_proj"],
    },
    "orthogonal": {"init_lora_weights": "orthogonal"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(base, tmp_path, name):
    check(base("llama-biases"), train(base("llama-biases"), tmp_path, **SETTINGS[name]))


VOCABULARY = {
    "adapted-head": {"target_modules": ["lm_head"], "use_dora": True},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "both-saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "kept-tied-by-the-head": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "one-of-each": {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
}


@pytest.mark.parametrize("model", ["llama", "llama-tied"])
@pytest.mark.parametrize("name", VOCABULARY)
def test_the_embedding_and_the_head(base, tmp_path, name, model):
    check(base(model), train(base(model), tmp_path, **VOCABULARY[name]))


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["v_proj"]},
        {"target_modules": r".*0.*v_proj|.*q"},
        {"exclude_modules": r".*\.1\..*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1, 5], "layers_pattern": "layers"},
    ],
    ids=str,
)
def test_a_narrowed_config_leaves_tensors_out_as_in_peft(base, adapter, changes):
    change_config(adapter, **changes)
    with pytest.warns(UserWarning, match=r"does not target.*: model\.layers\.\d\.self_attn"):
        check(base("llama"), adapter)


def test_a_target_without_tensors_draws_a_warning(base, adapter):
    change_tensors(adapter, lambda tensors: {name: None for name in tensors if QUERY in name})
    with pytest.warns(UserWarning, match=r"no tensors .*: model\.layers\.1\.self_attn\.q_proj$"):
        check(base("llama"), adapter)


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("name", ["llama-biases", "gpt2"])
def test_over_a_quantized_checkpoint(base, tmp_path, name, dora, device):
    def make(module, n, k):
        """Each has a column order of its own, which keeps q, k and v, and gate and up, apart."""
        seed = zlib.crc32(module.encode())
        return stored.gptq(stored.Integers.random(n, k, seed=seed, act_order=True))

    quantized, twin = stored.write_twins(base(name), tmp_path, stored.GPTQ, make)
    adapter = train(twin, tmp_path / "adapter", use_dora=dora)
    ours = load(quantized, adapter, device=device).logits(TOKENS)
    assert relative_error(ours, with_peft(families.load(twin), adapter)) < 1e-5


def test_a_saved_module_displaces_a_quantized_one(base, tmp_path):
    quantized, twin = stored.write_twins(
        base("llama"),
        tmp_path,
        stored.GPTQ,
        lambda _, n, k: stored.gptq(stored.Integers.random(n, k)),
    )
    adapter = train(twin, tmp_path / "adapter", modules_to_save=["up_proj"])
    with pytest.warns(UserWarning, match="up_proj.* holds floats"):
        ours = load(quantized, adapter).logits(TOKENS)
    assert relative_error(ours, with_peft(families.load(twin), adapter)) < 1e-5


def test_over_weights_that_are_quantized_while_loading(base, tmp_path, device):
    adapter = train(base("phi3"), tmp_path, use_dora=True)
    rounded = families.load(base("phi3"))
    oracles.round_weights(oracles.block_projections(rounded), "w4a16")
    ours = load(base("phi3"), adapter, device=device, scheme="w4a16").logits(TOKENS)
    assert relative_error(ours, with_peft(rounded, adapter)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_bfloat16_is_as_accurate_as_in_peft(base, tmp_path, name, device):
    adapter = train(base(name), tmp_path, use_dora=True)
    exact = with_peft(families.load(base(name)), adapter)
    theirs = with_peft(families.load(base(name), torch.bfloat16), adapter)
    ours = load(base(name), adapter, device=device, dtype="bfloat16").logits(TOKENS)
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


def test_generation(base, tmp_path, device):
    targets = ["k_proj", "gate_proj", "down_proj", "lm_head"]
    adapter = train(base("llama"), tmp_path, target_modules=targets, use_dora=True)
    oracle = peft.PeftModel.from_pretrained(families.load(base("llama")), adapter)
    prompts = [TOKENS[:9], TOKENS[9:12]]
    generated = load(base("llama"), adapter, device=device).generate_batch(prompts, max_tokens=5)
    for prompt, ours in zip(prompts, generated, strict=True):
        theirs = oracles.logits(oracle, prompt + ours)[len(prompt) - 1 : -1].argmax(-1)
        assert ours == theirs.tolist()


def test_a_checkpoint_that_another_class_saved(base, tmp_path):
    adapter = train(base("gpt2"), tmp_path / "adapter", bias="all")
    transformers.AutoModel.from_pretrained(base("gpt2")).save_pretrained(tmp_path / "bare")
    check(tmp_path / "bare", adapter)


def test_an_adapter_in_the_models_own_folder(base, adapter):
    expected = load(base("llama"), adapter).logits(TOKENS)
    shutil.copytree(base("llama"), adapter, dirs_exist_ok=True)
    np.testing.assert_array_equal(load(adapter, adapter).logits(TOKENS), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_files_as_people_save_them(base, adapter, dtype):
    change_tensors(adapter, lambda tensors: {name: t.to(dtype) for name, t in tensors.items()})
    change_config(adapter, lora_alpha=8)
    expected = with_peft(families.load(base("llama")), adapter)

    path = adapter / "adapter_config.json"
    nulls = dict.fromkeys([*json.loads(path.read_text()), "enable_lora"])
    text = json.dumps(nulls | {"peft_type": "LORA", "r": 4.0, "newer": False}, indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert relative_error(load(base("llama"), adapter).logits(TOKENS), expected) < 1e-5


def test_the_adapter_counts_among_the_weights(base, adapter):
    plain, adapted = (
        _core.describe_model(
            base("llama"), _options.LoadOptions(device="reference", adapter=each).native()
        )
        for each in (None, adapter)
    )
    layers, rank, inputs, outputs = 2, 4 + 4, 96, 96 + 32 + 32
    assert adapted.weight_bytes - plain.weight_bytes == layers * rank * (inputs + outputs) * 4


def test_run_gives_the_adapter_to_the_model_and_not_to_the_draft(command, tmp_path):
    model = checkpoints.write_random(tmp_path / "model", CONFIGS["llama"] | {"vocab_size": 286})
    draft = checkpoints.write_random(tmp_path / "draft", CONFIGS["gpt2"] | {"vocab_size": 286})
    write_tokenizer(model)
    adapter = train(model, tmp_path / "adapter")
    flags = ["--prompt=a b", "--max-tokens=8", "--device=cpu", "--draft", draft]
    result = command("run", model, "--adapter", adapter, *flags)
    plain, adapted = (load(model, each).generate("a b", max_tokens=8) for each in (None, adapter))
    assert plain != adapted
    assert result.stdout == adapted + "\n"


def test_verify_takes_an_adapter(base, tmp_path, verify):
    adapter = train(base("llama"), tmp_path, use_dora=True, modules_to_save=["lm_head"])
    status, *_ = verify(base("llama"), "--adapter", adapter, "--scheme", "w8a8-int8")
    assert status == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("lora_bias", True),
        ("use_qalora", True),
        ("alora_invocation_tokens", [3]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", {"embed_tokens": [1]}),
        ("target_parameters", ["mlp.up_proj.weight"]),
        ("a_variant_to_come", 2),
        ("r", 0),
        ("lora_alpha", "6"),
        ("target_modules", "(q_proj"),
        ("rank_pattern", {"[": 4}),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused(base, adapter, key, value):
    change_config(adapter, **{key: value})
    with pytest.raises(CheckpointError, match=f'adapter_config.json: "{key}" must'):
        load(base("llama"), adapter)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        (QUERY + ".lora_A.weight", torch.ones(5, 96), "has shape [5, 96], but"),
        (QUERY + ".lora_B.weight", torch.ones(4, 96), "has shape [4, 96], but"),
        (QUERY + ".lora_B.weight", torch.ones(96, 4, dtype=torch.int8), "must be F64"),
        (QUERY + ".lora_B.weight", torch.full((96, 4), torch.nan), "must be finite"),
        (QUERY + ".lora_B.weight", None, None),
        (QUERY + ".lora_magnitude_vector", torch.ones(96), "is for DoRA"),
        (QUERY + ".lora_B.bias", torch.ones(96), "has no place"),
        (QUERY + ".base_layer.bias", torch.ones(96), "has no place"),
        (QUERY.replace(".1.", ".2.") + ".lora_A.weight", torch.ones(4, 96), "has no place"),
        (LAYER + "self_attn.qkv_proj.lora_A.weight", torch.ones(4, 96), "has no place"),
        ("base_model.model.score.weight", torch.ones(2, 96), "has no place"),
        ("base_model.model.lm_head.weight", torch.ones(215, 96), "has shape [215, 96], but"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, 211), "adapts an"),
    ],
)
def test_a_tensor_that_would_not_be_applied_is_refused(base, adapter, name, tensor, problem):
    change_tensors(adapter, lambda _: {name: tensor})
    missing = f'has no "{name.removeprefix("base_model.model.")}"'
    message = f'adapter_model.safetensors: tensor "{name}" {problem}' if problem else missing
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(base("llama"), adapter)


def test_a_capped_head_is_refused(base, tmp_path):
    with pytest.raises(CheckpointError, match=r"lm_head\.lora_A\.weight.* logits are capped"):
        load(base("gemma2"), train(base("gemma2"), tmp_path, target_modules=["lm_head"]))


def test_wrong_folders_are_refused(base, adapter):
    def refused(model, folder, message):
        with pytest.raises(narrowgauge.Error, match=message):
            load(model, folder)

    llama = base("llama")
    refused(llama, "someone/adapter", "no such folder")
    refused(llama, 3, "must be a folder")
    refused(llama, adapter / "adapter_config.json", "it is a file")
    refused(llama, llama, "adapter_config.json")
    refused(adapter, None, "holds an adapter and no config.json")
    refused(base("gpt2"), adapter, "has no place in this gpt2 model")
    change_config(adapter, target_modules=["o_proj"])
    refused(llama, adapter, "has no tensor for any module")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    refused(llama, adapter, "adapter_model.bin is a pickle, which can run code and is never opened")
