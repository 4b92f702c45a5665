"""Small layers of `narrowgauge.torch`, for the tests of that package."""

import numpy as np
import pytest
import torch

import mixtures
import narrowgauge
import narrowgauge.torch
from oracles import normal

N, K = 72, 128
EXPERTS, TOP_K = 4, 2

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def randn(*shape, device="cpu", dtype=torch.float32, seed=1):
    return torch.from_numpy(normal(*shape, seed=seed)).to(device, dtype)


def weight(scheme="w4a16", *, rows=N, columns=K, seed=0):
    return narrowgauge.quantize(normal(rows, columns, seed=seed) / columns**0.5, scheme)


def linear(scheme="w4a16", device="cpu", *, rows=N, seed=0):
    bias = normal(rows, seed=seed + 100)
    return narrowgauge.torch.Linear(weight(scheme, rows=rows, seed=seed), bias, device=device)


def experts(scheme="w4a16", *, count=EXPERTS, **options):
    return mixtures.quantized(mixtures.random_experts(count, K, 64, **options), scheme)


def moe(scheme="w4a16", device="cpu", *, seed=10):
    return narrowgauge.torch.Moe(
        experts(scheme, seed=seed),
        mixtures.random_router(EXPERTS, K, TOP_K),
        shared=experts(scheme, count=1, seed=seed + 20),
        shared_gate=normal(K, seed=seed) / K**0.5,
        device=device,
    )


def routes(*leading, device="cpu"):
    """Ids from -1 to one past the last expert, in int64, and their weights."""
    ids = np.random.default_rng(0).integers(-1, EXPERTS + 1, (*leading, 3))
    return torch.from_numpy(ids).to(device), randn(*leading, 3, device=device, seed=2)


def assert_same_weight(actual, expected):
    assert actual.scheme == expected.scheme
    actual, expected = actual.parts(), expected.parts()
    assert actual.keys() == expected.keys()
    for name, part in expected.items():
        np.testing.assert_array_equal(actual[name], part, strict=True, err_msg=name)
