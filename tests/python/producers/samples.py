"""A tiny Llama for a producer to quantize, and the checks on what it then wrote."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

import checkpoints
import narrowgauge
import oracles
from oracles import relative_error

# No projection is square, so that a transposed one cannot pass.
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 192,
    "max_position_embeddings": 128,
}
TOKENS = oracles.random_tokens(24, LLAMA["vocab_size"])
CALIBRATION = torch.randint(
    LLAMA["vocab_size"], (8, 64), generator=torch.Generator().manual_seed(1)
)


@dataclasses.dataclass
class Sample:
    folder: Path
    # In float32, with the values that the producer itself reads from `folder`.
    dequantized: transformers.PreTrainedModel
    # The same, rounding its activations as the checkpoint asks. None if it does not ask.
    fake_quantized: transformers.PreTrainedModel | None = None
    # Loads our plain checkpoint as such a model, if it names its tensors otherwise.
    load_plain: Callable | None = None


def write_source(folder, dtype, **settings):
    """A few rows have one sign, which puts their zero points at the ends of the codes' range."""
    checkpoints.write_random(folder, {**LLAMA, **settings})
    model = oracles.load(folder, dtype)
    for projection in oracles.block_projections(model):
        rows = projection.weight.data
        rows[3] = rows[3].abs()
        rows[12] = -rows[12].abs()
    model.save_pretrained(folder)
    return folder


def float_model(source, tensors, load=oracles.load):
    """The architecture of `source`, with each of its tensors taken from `tensors`."""
    model = load(source)
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


def with_rounded_inputs(model, roundings):
    """A copy in which each module that `roundings` names first passes its input through one."""
    model = copy.deepcopy(model)
    for path, rounding in roundings.items():
        model.get_submodule(path).register_forward_pre_hook(lambda _, x, f=rounding: f(x[0]))
    return model


def with_rounded_blocks(model, rounding, skipped=()):
    """The same for the blocks' projections, with a rounding in NumPy."""
    projections = oracles.block_projections(model)
    paths = [path for path, module in model.named_modules() if module in projections]

    def round_tensor(x):
        return torch.from_numpy(rounding(x.numpy()))

    return with_rounded_inputs(model, {path: round_tensor for path in paths if path not in skipped})


def modules_with(part, tensors):
    return [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]


def stored_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {
        name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()
    }


def check_values(sample, command):
    output = sample.folder.with_name("ours")
    result = command("dequantize", sample.folder, "-o", output, "--dtype", "float32")
    assert result.returncode == 0, result.stderr
    ours = sample.load_plain(output).state_dict() if sample.load_plain else stored_tensors(output)
    torch.testing.assert_close(dict(ours), dict(sample.dequantized.state_dict()), rtol=0, atol=0)


def check_weight_only_logits(sample):
    logits = narrowgauge.load(sample.folder, device="cpu", weight_only=True).logits(TOKENS)
    assert relative_error(logits, oracles.logits(sample.dequantized, TOKENS)) < 1e-5


def check_logits(sample):
    model = narrowgauge.load(sample.folder, device="cpu")
    unrounded = oracles.logits(sample.dequantized, TOKENS)
    if sample.fake_quantized is None:
        assert relative_error(model.logits(TOKENS), unrounded) < 1e-5
        return

    # A last bit can tip a code, which then disturbs all later tokens. That is rare for one alone.
    alone = [
        relative_error(model.logits([token]), oracles.logits(sample.fake_quantized, [token]))
        for token in TOKENS
    ]
    assert np.median(alone) < 1e-5
    expected = oracles.logits(sample.fake_quantized, TOKENS)
    assert relative_error(model.logits(TOKENS), expected) < relative_error(unrounded, expected)


def check(sample, command):
    check_values(sample, command)
    check_weight_only_logits(sample)
    check_logits(sample)
