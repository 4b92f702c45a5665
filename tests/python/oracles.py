"""What the results should be, according to NumPy, torch and transformers."""

import numpy as np
import torch
import transformers

import narrowgauge
from rounding import ACTIVATIONS

SCHEMES = ["none", "w8a16", "w4a16", *ACTIVATIONS]


def as_float64(array):
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().double().numpy()
    return np.asarray(array).astype(np.float64)


def relative_error(actual, expected):
    actual, expected = as_float64(actual), as_float64(expected)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_tokens(count, vocabulary):
    return np.random.default_rng(0).integers(0, vocabulary, count).tolist()


def round_activations(x, scheme):
    """The values that enter the product of a named scheme."""
    x = as_float64(x).astype(np.float32)
    return ACTIVATIONS[scheme](x) if scheme in ACTIVATIONS else x


def linear(x, weight, bias=None):
    y = as_float64(round_activations(x, str(weight.scheme))) @ as_float64(weight.dequantize()).T
    return y if bias is None else y + as_float64(bias)


def load(model, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


def logits(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens], device=model.device)).logits[0]


def block_projections(model):
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    return [module for module in model.base_model.modules() if isinstance(module, kinds)]


def round_weights(modules, scheme, **options):
    """Leaves the modules in floating point, on the values that a scheme's codes stand for."""
    for module in modules:
        transposed = not isinstance(module, torch.nn.Linear)
        weight = module.weight.T if transposed else module.weight
        values = torch.from_numpy(narrowgauge.quantize(weight, scheme, **options).dequantize())
        module.weight = torch.nn.Parameter(values.T if transposed else values)


def round_inputs(modules, scheme):
    for module in modules:
        module.register_forward_pre_hook(
            lambda _, inputs: torch.from_numpy(round_activations(inputs[0], scheme))
        )
