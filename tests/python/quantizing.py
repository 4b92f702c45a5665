"""Tiny models with a tokenizer whose words are numbers, and `narrowgauge quantize` on them."""

import contextlib
import io
import json

import numpy as np
import pytest
import safetensors.torch
import tokenizers

import checkpoints
import families
import mixture_families
import narrowgauge
from narrowgauge import _cli

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VOCABULARY = 211
LENGTH = 48
SAMPLES = np.random.default_rng(0).integers(0, VOCABULARY, (4, LENGTH)).tolist()

DENSE = {
    **{name: checkpoints.TINY[name] for name in ("llama", "llama-tied", "llama-biases", "gpt2")},
    **{
        name: families.CONFIGS[name]
        for name in ("mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3", "gemma3-multimodal")
    },
}
MIXTURES = {f"moe-{name}": name for name in (*mixture_families.MAIN, "deepseek-v2-lite")}
MODELS = [*DENSE, *MIXTURES]


def write_model(folder, name, every_expert=False):
    if name in DENSE:
        families.write(folder, DENSE[name])
    elif every_expert:
        mixture_families.write(folder, mixture_families.with_every_expert(MIXTURES[name]))
    else:
        mixture_families.write(folder, mixture_families.CONFIGS[MIXTURES[name]])
    return add_text(folder)


def add_text(folder, samples=SAMPLES):
    words = {str(token): token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(" ".join(str(token) for sample in samples for token in sample))
    return folder


def calibration(folder):
    return "--calibration", folder / "text", "--seq-len", LENGTH


def quantize(source, output, *flags, device="cpu"):
    """In this process. Gives the report, and raises what the command would print."""
    flags = ("--device", device, "--dtype", "float32", "--json", *flags)
    return json.loads(_run("quantize", source, "-o", output, *flags))


def dequantize(source, output):
    _run("dequantize", source, "-o", output)


def _run(*line):
    arguments = _cli._parser().parse_args(list(map(str, line)))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        arguments.command(arguments)
    return printed.getvalue()


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {
        name: each for file in files for name, each in safetensors.torch.load_file(file).items()
    }


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def logits(folder, **options):
    model = narrowgauge.load(folder, device="cpu", **options)
    return np.concatenate([model.logits(sample) for sample in SAMPLES])
