"""What the tests of the transformers adapter share. Their oracle is plain transformers."""

import functools
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

import checkpoints
import families
import mixture_families
import narrowgauge.torch
import narrowgauge.transformers
import oracles
import quantizing

ROOT = Path(__file__).parents[2]
DEVICES = quantizing.DEVICES
TOKENS = torch.tensor(oracles.random_tokens(60, 211)).view(2, 30)

_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "vocab_size": 211,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {**_SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
# Families that the library's own runtime lacks.
FOREIGN = {
    "olmo2": {**_SIZES, "model_type": "olmo2", "num_key_value_heads": 2},
    "olmo2-heads-of-128": {
        **_SIZES,
        "model_type": "olmo2",
        "num_key_value_heads": 1,
        "head_dim": 128,
    },
    "olmo2-heads-of-272": {
        **_SIZES,
        "model_type": "olmo2",
        "num_key_value_heads": 1,
        "head_dim": 272,
    },
    "gpt-neox": {**_SIZES, "model_type": "gpt_neox"},
    "falcon": {**_SIZES, "model_type": "falcon"},
    "mpt": {**_SIZES, "model_type": "mpt"},
    "mamba": {**_SIZES, "model_type": "mamba", "time_step_rank": 32},
    "rwkv": {**_SIZES, "model_type": "rwkv", "rescale_every": 1},
    "granite-moe": {**_EXPERTS, "model_type": "granitemoe"},
    "inkling": {
        **_SIZES,
        "model_type": "inkling_text",
        "num_key_value_heads": 2,
        "head_dim": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}
DENSE = {**FOREIGN, **quantizing.DENSE}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """From a name in `DENSE` or `quantizing.MIXTURES` to a folder, which must be left as it is."""

    @functools.cache
    def folder(name, **options):
        path = tmp_path_factory.mktemp(name)
        if name in FOREIGN:
            return checkpoints.write_random(path, FOREIGN[name], **options)
        if name in DENSE:
            return families.write(path, DENSE[name], **options)
        settings = mixture_families.CONFIGS[quantizing.MIXTURES[name]]
        return mixture_families.write(path, settings, **options)

    return folder


def load(folder, scheme=None, **options):
    return narrowgauge.transformers.from_pretrained(
        folder, scheme, **{"dtype": torch.float32, **options}
    )


def load_plain(folder, model_class=None):
    """With every tensor in a place and every place filled."""
    if model_class is None:
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        model_class = getattr(transformers, name)
    model, report = model_class.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model


def logits(model, tokens=TOKENS, **inputs):
    with torch.no_grad():
        return model(tokens.to(model.device), **inputs).logits.cpu()


def assert_close(actual, expected):
    assert oracles.relative_error(actual, expected) < 2e-5


def layers_of(model, kind=narrowgauge.torch.Linear):
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def with_values_of(ours, plain):
    """Gives the plain model the values of each quantized Linear, which must be near its own."""
    for name, layer in layers_of(ours).items():
        weight = plain.get_submodule(name).weight.data
        values = torch.from_numpy(layer.quantized_weight().dequantize())
        assert oracles.relative_error(values, weight) < 0.2, name
        weight.copy_(values)
    return plain


def run_script(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
    return runpy.run_path(str(ROOT / path), run_name="__main__")
