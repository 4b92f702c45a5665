"""Checkpoints that GPTQModel quantizes and saves, against what it loads from them."""

import gptqmodel
import pytest
import tokenizers
import torch
import transformers

import samples

BASE = {"bits": 4, "group_size": 64, "sym": True, "desc_act": False}
ASYMMETRIC = {"sym": False}
ACT_ORDER = {"desc_act": True, "act_group_aware": False}

CONFIGS = {
    "4": {},
    "4-asymmetric": ASYMMETRIC,
    "4-asymmetric-v2": {**ASYMMETRIC, "format": "gptq_v2"},
    "4-v2": {"format": "gptq_v2"},
    "4-act-order": ACT_ORDER,
    "4-act-order-asymmetric": {**ACT_ORDER, **ASYMMETRIC},
    "4-act-order-static-groups": {**ACT_ORDER, "static_groups": True},
    "4-channel": {**ACT_ORDER, "group_size": -1},
    "4-with-head": {"lm_head": True},
    "2-asymmetric": {"bits": 2, **ASYMMETRIC},
    "3": {"bits": 3},
    "3-asymmetric": {"bits": 3, **ASYMMETRIC},
    "3-asymmetric-v2": {"bits": 3, **ASYMMETRIC, "format": "gptq_v2"},
    "8": {"bits": 8},
    "8-act-order-asymmetric": {"bits": 8, **ACT_ORDER, **ASYMMETRIC},
    "dynamic": {
        "dynamic": {
            r"-:model\.layers\.0\.self_attn\.k_proj": {},
            r"+:.*\.1\..*gate_proj": {"bits": 8, "group_size": 32},
            r".*down_proj": {"group_size": 128, "sym": False},
        }
    },
}


@pytest.fixture(autouse=True)
def _quick_and_tidy(monkeypatch, tmp_path):
    """By default it compiles for minutes, fails on two cores and leaves logs where it runs."""
    monkeypatch.setenv("GPTQMODEL_DISABLE_PACK_EXT", "1")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    monkeypatch.chdir(tmp_path)


def write_tokenizer(folder):
    """The producer insists on one, even for calibration data that is already tokens."""
    vocabulary = {str(token): token for token in range(samples.LLAMA["vocab_size"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    ).save_pretrained(folder)


def write(name, folder):
    source = samples.write_source(folder / "source", torch.float16)
    write_tokenizer(source)
    config = gptqmodel.QuantizeConfig(
        **{**BASE, **CONFIGS[name]}, device="cpu", offload_to_disk=False
    )
    model = gptqmodel.GPTQModel.load(str(source), config, dtype=torch.float16)
    rows = samples.CALIBRATION.tolist()
    model.quantize(
        [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows],
        backend=gptqmodel.BACKEND.GPTQ_TORCH,
    )
    model.save(str(folder / "model"))

    loaded = gptqmodel.GPTQModel.load(
        str(folder / "model"),
        device="cpu",
        backend=gptqmodel.BACKEND.GPTQ_TORCH,
        dtype=torch.float16,
    ).model
    tensors = loaded.state_dict()
    for path, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()  # It computes in the type of the scales.
            tensors[f"{path}.weight"] = module.dequantize_weight().T
    return samples.Sample(folder / "model", samples.float_model(source, tensors))


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_the_producer(name, tmp_path, command):
    samples.check(write(name, tmp_path), command)
