import ml_dtypes
import numpy as np
import pytest
import torch

import narrowgauge
from oracles import normal


def test_e4m3_rounds_as_torch_does():
    """Every bfloat16 in range, ties included. A largest value of 448 makes the scale 1."""
    values = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    values = values[np.abs(values) <= 448][None, :]
    expected = torch.from_numpy(values).to(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(narrowgauge.quantize(values, "w8a8-fp8").dequantize(), expected)


@pytest.mark.parametrize(
    ("scheme", "group_size", "columns", "levels"),
    [
        ("w8a16", None, 576, 127),
        ("w4a16", None, 128, 7),
        ("w4a16", 32, 32, 7),
        ("w4a16", 0, 576, 7),
    ],
)
def test_integer_error_is_within_half_a_step_of_its_group(scheme, group_size, columns, levels):
    weight = normal(33, 576) * np.geomspace(1, 1000, 576, dtype=np.float32)
    error = np.abs(
        narrowgauge.quantize(weight, scheme, group_size=group_size).dequantize() - weight
    )
    for begin in range(0, 576, columns):
        group = np.s_[:, begin : begin + columns]
        step = np.abs(weight[group]).max(axis=1, keepdims=True) / levels
        assert (error[group] <= step / 2).all()


def test_a_weight_describes_itself():
    weight = narrowgauge.quantize(normal(3, 64), "w4a16", group_size=32)
    assert (weight.shape, str(weight.scheme)) == ((3, 64), "w4a16 (group 32)")
    weight = narrowgauge.quantize(normal(3, 64), "w8a8-int8", weight_only=True)
    assert weight.scheme == narrowgauge.Scheme.named("w8a16")


def test_the_source_may_be_any_float_array():
    values = torch.from_numpy(normal(5, 70)).bfloat16()
    plain = values.float().numpy()
    read_only = plain.copy()
    read_only.flags.writeable = False
    sources = [
        values,
        torch.nn.Parameter(values.float()),
        plain.astype(ml_dtypes.bfloat16),
        plain.astype(">f4"),
        np.asfortranarray(plain),
        read_only,
    ]
    for source in sources:
        np.testing.assert_array_equal(narrowgauge.quantize(source, "none").dequantize(), plain)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (normal(2, 64), {"scheme": "w3"}, "unknown scheme 'w3'.*w4a16"),
        (normal(2, 64), {"scheme": "w4a16", "group_size": 48}, "multiple of 32"),
        (normal(2, 64), {"scheme": "w4a16", "group_size": 32.0}, "must be an integer"),
        (np.zeros((2, 64)), {"scheme": "w4a16"}, "holds float64"),
        (torch.zeros(2, 64).double(), {"scheme": "w4a16"}, "holds float64"),
        ([[1.0]], {"scheme": "w4a16"}, "got a list"),
        (np.full((2, 64), np.nan, np.float32), {"scheme": "w4a16"}, "finite"),
        (normal(64), {"scheme": "w4a16"}, r"\[64\]"),
    ],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        narrowgauge.quantize(weight, **options)


def test_an_unquantized_weight_is_a_copy():
    values = normal(4, 32)
    weight, expected = narrowgauge.quantize(values, "none"), values.copy()
    values[:] = 0
    np.testing.assert_array_equal(weight.dequantize(), expected)


def test_a_scheme_is_a_name():
    with pytest.raises(narrowgauge.InvalidArgument, match=r"w4a16.*but is None"):
        narrowgauge.quantize(normal(4, 32), None)


def test_a_quantization_is_checked_and_hashable_however_it_is_spelled():
    spelled = narrowgauge.Quantization(np.int8, block=[1, 32], outer_block=[0, 0])
    assert {spelled} == {narrowgauge.Quantization("int8", block=(1, 32), outer_block=(0, 0))}
    with pytest.raises(narrowgauge.InvalidArgument, match="int3"):
        narrowgauge.Quantization("int3")
