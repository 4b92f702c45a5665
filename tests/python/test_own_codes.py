"""Layers on the caller's own codes, scales and quantized activations."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowgauge
import rounding
from narrowgauge import Linear, Quantization, QuantizedWeight, Scheme, ops
from oracles import SCHEMES, as_float64, linear, normal, relative_error
from rounding import ACTIVATIONS, E2M1, E4M3, E8M0, spread

N, K = 105, 320
X = normal(17, K, seed=1)


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def tolerance(device, scheme):
    """Hopper's FP8 tensor cores keep fewer bits of a partial sum than float32 has."""
    return 2**-10 if device == "cuda" and "fp8" in scheme else 1e-5


def on(device, x):
    return torch.from_numpy(x).cuda() if device == "cuda" else x


def integers(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape, np.int8)


def positive(*shape):
    return np.abs(normal(*shape, seed=2)) + 0.5


@pytest.mark.parametrize(
    ("scheme", "element", "count"), [("mxfp8", E4M3, 256), ("mxfp4", E2M1, 16)]
)
def test_every_float_code_under_every_scale(scheme, element, count):
    codes = np.arange(count, dtype=np.uint8).view(element)
    codes = np.tile(np.resize(codes[np.isfinite(codes)], 256), (246, 1))
    scales = np.arange(246, dtype=np.uint8).view(E8M0)[:, None]
    weight = QuantizedWeight(scheme, codes, scales.repeat(8, axis=1))
    np.testing.assert_array_equal(weight.dequantize(), as_float64(codes) * as_float64(scales))


def test_every_int4_code_in_each_form():
    codes, one = np.arange(-8, 8, dtype=np.int8)[None], np.ones((1, 1), ml_dtypes.bfloat16)
    packed = np.frombuffer(bytes.fromhex("98badcfe10325476"), np.uint8)[None]
    for form in (codes, codes.astype(ml_dtypes.int4), packed, torch.from_numpy(codes)):
        weight = QuantizedWeight("w4a16", form, one, columns=16)
        np.testing.assert_array_equal(weight.dequantize(), codes)
    with pytest.raises(narrowgauge.InvalidArgument, match=r"to_signed.*columns="):
        QuantizedWeight("w4a16", packed, one)


@pytest.mark.parametrize(
    ("scheme", "scales", "values"),
    [("w4a16", 2, [2, -2, 6]), ("mxfp4", np.uint8([[127]]), [0.5, -6, 1.5])],
)
def test_packed_codes_of_odd_k(scheme, scales, values):
    weight = QuantizedWeight(scheme, np.uint8([[0xF1, 0x03]]), scales, columns=3)
    assert weight.dequantize().tolist() == [values]


def test_single_scales_may_be_numbers():
    codes = integers(-8, 8, 4, 128)
    per_tensor = QuantizedWeight("w8a8-fp8-tensor", codes.astype(E4M3), 0.25)
    np.testing.assert_array_equal(per_tensor.dequantize(), codes / 4)
    awq = QuantizedWeight("w4a8-fp8", codes, np.ones((4, 1), np.float16), outer_scales=0.5)
    np.testing.assert_array_equal(awq.dequantize(), codes / 2)


def test_groups_are_copied():
    scheme, groups = Scheme(Quantization("int8", block=(1, 32))), np.int32([1, 0] * 32)
    weight = QuantizedWeight(scheme, np.ones((1, 64), np.int8), np.float32([[1, 2]]), groups=groups)
    groups[:] = 0
    assert weight.dequantize().tolist() == [[2, 1] * 32]


def test_dtype_objects_become_names():
    given = Quantization(np.int8, scale_type=torch.float16)
    assert given == Quantization("int8", scale_type="float16")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("columns", [K, 33])
def test_parts_make_the_same_weight(scheme, columns):
    weight = narrowgauge.quantize(normal(N, columns), scheme)
    copy = QuantizedWeight(weight.scheme, **weight.parts())
    np.testing.assert_array_equal(copy.dequantize(), weight.dequantize())


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_a_value_is_its_code_less_its_zero_times_its_scales(scheme):
    source = normal(130, K)
    weight = narrowgauge.quantize(source, scheme)
    parts = {name: as_float64(part) for name, part in weight.parts().items()}
    block = np.where(weight.scheme.weights.block, weight.scheme.weights.block, source.shape)
    zeros = spread(parts["zeros"], *block, source.shape) if "zeros" in parts else 0
    scales = spread(parts["scales"], *block, source.shape) * parts.get("outer_scales", 1)
    values = (parts["codes"] - zeros) * scales
    assert relative_error(weight.dequantize(), values) < 1e-6
    assert relative_error(values, source) < (0.13 if "4" in scheme else 0.03)


@pytest.mark.parametrize(("element", "reach"), [("int4", 8), ("int8", 128)])
@pytest.mark.parametrize("zero_points", ["integer", "offset"])
def test_zeros_act_order_multipliers_and_bias(device, element, reach, zero_points):
    codes, scales = integers(-reach, reach, N, K), positive(N, 5)
    groups = np.random.default_rng(0).permutation(K).astype(np.int32) // 64
    multipliers, bias = positive(K), normal(N)
    if zero_points == "integer":
        zeros = integers(-reach, reach, N, 5)
        values = (as_float64(codes) - zeros[:, groups]) * scales[:, groups]
    else:
        zeros = normal(N, 5)
        values = as_float64(codes) * scales[:, groups] + zeros[:, groups]
    scheme = Scheme(Quantization(element, block=(1, 64), zero_points=zero_points))
    weight = QuantizedWeight(
        scheme, codes, scales, zeros=zeros, groups=groups, input_multipliers=multipliers
    )
    y = Linear(weight, bias, device=device)(X)
    assert relative_error(y, (X * multipliers) @ values.T + bias) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "rounded"),
    [
        ("w8a8-int8", lambda x, scale: rounding.static(x, np.int8, scale)),
        ("w8a8-fp8-tensor", lambda x, scale: rounding.static(x, E4M3, scale)),
        ("w4a8-fp8", lambda x, scale: rounding.static(x, E4M3, scale)),
        ("nvfp4", rounding.nvfp4),
    ],
)
def test_a_static_input_scale(device, scheme, rounded):
    dynamic, scale = narrowgauge.quantize(normal(N, K), scheme), np.float32(0.013)
    layer = Linear(QuantizedWeight(scheme, **dynamic.parts(), input_scale=scale), device=device)
    expected = rounded(X, scale) @ as_float64(dynamic.dequantize()).T
    for x in (X, ops.quantize(on(device, X), layer.input_quantizer)):
        assert relative_error(layer(x), expected) < tolerance(device, scheme)


@pytest.mark.parametrize("scheme", ACTIVATIONS)
def test_quantized_input(device, scheme):
    weight = narrowgauge.quantize(normal(N, K), scheme)
    layer = Linear(weight, device=device)
    layouts = ["row_major", "swizzled_128x4", "swizzled_8x4"]
    for layout in layouts if scheme in ("mxfp8", "mxfp4", "nvfp4") else layouts[:1]:
        to = dataclasses.replace(layer.input_quantizer, scale_layout=layout)
        y = layer(ops.quantize(on(device, X), to))
        assert relative_error(y, linear(X, weight)) < tolerance(device, scheme)


@pytest.mark.parametrize("zero_points", ["none", "integer"])
def test_int32_sums_are_exact(device, zero_points):
    scheme = Scheme(Quantization("int8"), Quantization("int8", zero_points=zero_points))
    codes = integers(-128, 128, N, K)
    layer = Linear(QuantizedWeight(scheme, codes, positive(N)), device=device)
    x = ops.quantize(on(device, X + 1), layer.input_quantizer)
    inputs = as_float64(x.codes) - (0 if x.zeros is None else as_float64(x.zeros))
    np.testing.assert_array_equal(as_float64(layer(x, "int32")), inputs @ codes.T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("options", list(itertools.product([False, True], repeat=4)), ids=str)
def test_groupwise_options_are_independent(device, bits, options):
    has_bias, has_zeros, has_multipliers, has_alpha = options
    reach, sx, s2 = 2 ** (bits - 1), np.float32(0.02), np.float32(0.3)
    codes, scales = integers(-reach, reach, N, K), positive(N, 5).astype(np.float16)
    zeros = (normal(N, 5) * reach / 2).astype(np.float16) if has_zeros else None
    multipliers = positive(K) if has_multipliers else None
    bias = normal(N) * 100 if has_bias else None
    weights = Quantization(
        f"int{bits}",
        block=(1, 64),
        scale_type="float16",
        zero_points="offset" if has_zeros else "none",
        outer_block=(0, 0) if has_alpha else None,
    )
    scheme = Scheme(weights, Quantization(E4M3) if has_alpha else None)
    alpha = {"outer_scales": s2, "input_scale": sx} if has_alpha else {}
    weight = QuantizedWeight(
        scheme, codes, scales, zeros=zeros, input_multipliers=multipliers, **alpha
    )

    x = X * multipliers if has_multipliers else X
    x = as_float64(rounding.cast(x / sx, E4M3)) * sx * s2 if has_alpha else x
    values = codes * as_float64(scales).repeat(64, 1)
    values += zeros.repeat(64, 1) if has_zeros else 0
    expected = x @ values.T + (bias if has_bias else 0)
    # Where FP8 codes are expanded, a GPU rounds each weight to bfloat16.
    allowed = 2**-8 if device == "cuda" and has_alpha else 1e-5
    assert relative_error(Linear(weight, bias, device=device)(X), expected) < allowed


def qserve_per_channel(device):
    """A layer of a checkpoint's unsigned codes, s1 and sz, and those."""
    u, s1 = integers(0, 16, N, K), (positive(N) / 50).astype(np.float16)
    sz = integers(0, 16, N).astype(np.float16) * s1
    scheme = Scheme(Quantization("int4", zero_points="offset"), Quantization("int8"))
    scales = s1.astype(np.float32)
    weight = QuantizedWeight(scheme, u - 8, scales, zeros=8 * scales - sz)
    return Linear(weight, device=device), as_float64(u), as_float64(s1), as_float64(sz)


@pytest.mark.parametrize("rows", [1, 17])
def test_qserve_per_channel_from_floats(device, rows):
    (layer, u, s1, sz), x = qserve_per_channel(device), X[:rows] + 0.5
    sums = as_float64(x).sum(axis=1, keepdims=True)
    expected = s1 * (rounding.per_token(x, np.int8) @ u.T) - sz * sums
    assert relative_error(layer(x), expected) < 1e-5


@pytest.mark.parametrize("scale_type", ["float32", "float16"])
@pytest.mark.parametrize("sums", ["float32", "float16"])
def test_qserve_per_channel_from_codes(device, scale_type, sums):
    layer, u, s1, sz = qserve_per_channel(device)
    to = narrowgauge.Quantizer(Quantization("int8", scale_type=scale_type), sums=sums)
    x = ops.quantize(on(device, X + 0.5), to)
    expected = as_float64(x.scales) * s1 * (as_float64(x.codes) @ u.T) - sz * as_float64(x.sums)
    assert relative_error(layer(x), expected) < 1e-5


def test_qserve_per_channel_asks_for_row_sums():
    layer = qserve_per_channel("cpu")[0]
    np.testing.assert_array_equal(layer(ops.quantize(X, layer.input_quantizer)), layer(X))
    with pytest.raises(narrowgauge.InvalidArgument, match="needs its row sums"):
        layer(ops.quantize(X, Quantization("int8")))


def test_mx_activations_in_e5m2(device):
    weight = narrowgauge.quantize(normal(N, K), "mxfp8")
    activations = dataclasses.replace(weight.scheme.activations, element="float8_e5m2")
    scheme = Scheme(weight.scheme.weights, activations)
    layer = Linear(QuantizedWeight(scheme, **weight.parts()), device=device)
    expected = rounding.mx(X, rounding.E5M2) @ as_float64(weight.dequantize()).T
    for x in (X, ops.quantize(on(device, X), layer.input_quantizer)):
        assert relative_error(layer(x), expected) < 1e-5


def test_fast_math_gives_mx_layers_fp8_tokens():
    weight = narrowgauge.quantize(normal(N, K), "mxfp4")
    expected = rounding.per_token(X, E4M3) @ as_float64(weight.dequantize()).T
    assert relative_error(Linear(weight, math="fast")(X), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": positive(N + 1)}, r"\[105, 1\].*\[106\]"),
        ({"scales": positive(N).astype(np.float16)}, "float32.*float16"),
        ({"scales": np.full(N, np.inf, np.float32)}, "finite, got inf"),
        ({"scales": np.ones(N)}, "scales must be an array of float32.*float64"),
        ({"groups": np.zeros(K, np.int64)}, "groups must be an array of int32.*int64"),
        ({"columns": 7}, r"columns is 7.*\[105, 320\]"),
        ({"scales": None}, "needs scales"),
        ({"codes": normal(N, K)}, "int8.*float32"),
        ({"zeros": integers(0, 1, N)}, "takes no zeros"),
        ({"input_scale": -2.0}, "positive, got -2"),
    ],
)
def test_bad_parts(change, message):
    parts = {"codes": integers(-128, 128, N, K), "scales": positive(N), **change}
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        QuantizedWeight("w8a8-int8", **parts)


def test_input_in_another_form():
    layer = Linear(narrowgauge.quantize(normal(N, K), "w8a8-int8"))
    with pytest.raises(narrowgauge.InvalidArgument, match=r"int8.*e4m3|e4m3.*int8"):
        layer(ops.quantize(X, Quantization("float8_e4m3fn")))
