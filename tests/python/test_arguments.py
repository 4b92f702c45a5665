"""Ordinary mistakes, and the several ways to spell one value."""

import itertools

import numpy as np
import pytest
import torch

import narrowgauge
from narrowgauge import Quantization, QuantizedWeight, Quantizer, Scheme, ops
from oracles import normal

X = normal(2, 32)
FP8 = Quantization("float8_e4m3fn")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Scheme("w4a16"), r"Scheme\.named\('w4a16'\)"),
        (lambda: Scheme(FP8, "int8"), "activations must be a Quantization"),
        (lambda: Quantizer("int8"), "must be a Quantization"),
        (lambda: narrowgauge.QuantizedTensor("int8", X, X), "must be a Quantization"),
        (lambda: narrowgauge.load(None), "folder or a name.*None"),
        (lambda: ops.norm(X, epsilon=None), "epsilon must be a .*number"),
        (lambda: ops.norm(X, epsilon=torch.ones(2)), "epsilon must be a .*number"),
        (lambda: ops.quantize(X, Quantizer(FP8, clamp=(None, 1))), "clamp must be a .*number"),
        (lambda: ops.quantize(X, Quantizer(FP8, upper_bound="9")), "bound must be a .*number"),
        (lambda: ops.quantize(X, Quantizer(FP8, scale=10**400)), "scale must be a .*number"),
        (lambda: QuantizedWeight("none", X, input_scale="1"), "input_scale must be a .*number"),
    ],
)
def test_a_mistake_is_an_invalid_argument(mistake, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        mistake()


@pytest.mark.parametrize("one", [1, np.float16(1), np.array(1.0), torch.tensor(1.0)])
def test_any_scalar_is_a_number(one):
    np.testing.assert_array_equal(ops.norm(X, epsilon=one), ops.norm(X, epsilon=1.0))


def test_the_head_follows_the_group_size_however_its_scheme_is_spelled(tiny):
    def logits(**options):
        return narrowgauge.load(tiny("llama"), device="cpu", **options).logits([1, 2, 3])

    grouped = narrowgauge.quantize(X, "w4a16", group_size=32).scheme
    expected = logits(scheme=grouped, head_scheme=grouped)
    for scheme, head_scheme in itertools.product(["w4a16", Scheme.named("w4a16")], repeat=2):
        found = logits(scheme=scheme, head_scheme=head_scheme, group_size=32)
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(
        logits(scheme="w4a16", head_scheme="w8a16", group_size=32),
        logits(scheme=grouped, head_scheme="w8a16"),
    )
