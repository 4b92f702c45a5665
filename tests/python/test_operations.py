import dataclasses
import math

import numpy as np
import pytest
import torch

import narrowgauge
import rounding
from narrowgauge import Quantization, QuantizedTensor, Quantizer, Scheme, ops, weights
from oracles import as_float64, normal, relative_error
from rounding import ACTIVATIONS, E2M1, E4M3, E5M2, E8M0

INT8 = Quantization("int8")
INT8_TENSOR = Quantization("int8", block=(0, 0))
FP8 = Quantization("float8_e4m3fn")
K = 200


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request):
    """Turns a NumPy array into each kind that the operations take."""
    if request.param == "numpy":
        return lambda x: x
    return lambda x: torch.from_numpy(x).to("cuda" if request.param == "cuda" else "cpu")


def restored(quantized):
    return as_float64(ops.dequantize(quantized))


def activations_of(scheme):
    return Scheme.named(scheme).activations


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1])
def test_every_code_and_every_tie(put, element):
    codes = np.arange(16 if element is E2M1 else 256, dtype=np.uint8)
    values = codes.view(element).astype(np.float32)
    form = Quantization(element.__name__, block=(0, 0))
    stored = codes[::2] | codes[1::2] << 4 if element is E2M1 else codes
    given = QuantizedTensor(form, put(stored[None]), put(np.ones(1, np.float32)))
    np.testing.assert_array_equal(restored(given)[0], values)

    steps = np.unique(values[np.isfinite(values)])
    ties = (steps[1:] + steps[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([steps, ties, *near, steps * 4])[None]
    found = restored(ops.quantize(put(x), Quantizer(form, scale=1.0)))
    np.testing.assert_array_equal(found, rounding.cast(x, element))


def test_every_e8m0_scale(put):
    scales = np.arange(255, dtype=np.uint8)[:, None]
    ones = np.ones((255, 32), E4M3).view(np.uint8)
    given = QuantizedTensor(activations_of("mxfp8"), put(ones), put(scales))
    np.testing.assert_array_equal(restored(given)[:, :1], as_float64(scales.view(E8M0)))


@pytest.mark.parametrize("scheme", ACTIVATIONS)
def test_each_schemes_activations(put, scheme):
    x = normal(3, 5, K) * np.geomspace(0.1, 10, K, dtype=np.float32)
    quantized = ops.quantize(put(x), activations_of(scheme))
    assert (quantized.shape, type(quantized.codes)) == (x.shape, type(put(x)))
    assert relative_error(restored(quantized), ACTIVATIONS[scheme](x)) < 1e-6


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("floor", [127, 127, 127, 0]),
        ("ratio_ceil", [127, 128, 128, 0]),
        ("rounded", [127, 127, 128, 0]),
        ("ceil", [128, 128, 128, 0]),
    ],
)
def test_mx_scale_rules(rule, expected):
    form = dataclasses.replace(activations_of("mxfp4"), scale_rule=rule)
    x = np.float32([[6, 6.5, 7, 0]]).repeat(32, axis=1)
    assert ops.quantize(x, form).scales.view(np.uint8).tolist() == [expected]


@pytest.mark.parametrize("layout", ["swizzled_128x4", "swizzled_8x4"])
def test_scales_may_be_written_swizzled(layout):
    x, form = normal(130, 77), activations_of("nvfp4")
    plain, swizzled = ops.quantize(x, form), ops.quantize(x, Quantizer(form, scale_layout=layout))
    assert swizzled.scales.tobytes() == weights.swizzle_scales(plain.scales, layout).tobytes()
    np.testing.assert_array_equal(restored(swizzled), restored(plain))


def test_blocks_and_static_scales_along_another_axis(put):
    x, scales = normal(64, 6), np.geomspace(0.01, 1, 64, dtype=np.float32)
    blocks = ops.quantize(put(x), Quantizer(activations_of("mxfp8"), axis=0))
    np.testing.assert_array_equal(restored(blocks), rounding.mx(x.T, E4M3).T)
    to = Quantizer(Quantization("int8", block=(0, 1)), axis=0, scale=put(scales))
    expected = rounding.static(x, np.int8, scales[:, None])
    np.testing.assert_array_equal(restored(ops.quantize(put(x), to)), expected)


@pytest.mark.parametrize("scheme", ACTIVATIONS)
def test_a_clamp_applies_to_every_format(put, scheme):
    x = normal(4, K)
    found = ops.quantize(put(x), Quantizer(activations_of(scheme), clamp=(-1, 0.5)))
    assert relative_error(restored(found), ACTIVATIONS[scheme](x.clip(-1, 0.5))) < 1e-6


def test_clamp_and_row_sums(put):
    x = normal(4, K)
    found = ops.quantize(put(x), Quantizer(INT8, clamp=(-1, 0.5), sums="float32"))
    clamped = x.clip(-1, 0.5)
    assert relative_error(restored(found), rounding.per_token(clamped, np.int8)) < 1e-6
    assert relative_error(found.sums, as_float64(clamped).sum(axis=1, keepdims=True)) < 1e-6


def test_zero_points_per_token(put):
    x = normal(4, K) + 1
    scale = np.ptp(x, axis=1, keepdims=True) / 255
    zero = np.rint(-128 - x.min(axis=1, keepdims=True) / scale)
    found = ops.quantize(put(x), Quantization("int8", zero_points="integer"))
    np.testing.assert_array_equal(as_float64(found.zeros), zero)
    codes = (np.rint(x / scale) + zero).clip(-128, 127)
    np.testing.assert_array_equal(as_float64(found.codes), codes)


def test_reciprocal_bounded_and_power_of_two_scales():
    x = normal(4, 256)
    tensor = Quantizer(INT8_TENSOR, scale=50.0, reciprocal=True)
    np.testing.assert_array_equal(ops.quantize(x, tensor).codes, rounding.cast(x * 50, np.int8))
    bounded = ops.quantize(x, Quantizer(FP8, upper_bound=1.0))
    assert relative_error(restored(bounded), rounding.static(x, E4M3, np.float32(1 / 448))) < 1e-6
    groups = Quantizer(activations_of("w8a8-fp8-block"), power_of_two_scales=True)
    expected = np.exp2(np.ceil(np.log2(as_float64(rounding.amax(x, 128)[:, ::128]) / 448)))
    np.testing.assert_array_equal(ops.quantize(x, groups).scales, expected)


@pytest.mark.parametrize(("kind", "one_pass"), [("rms", False), ("layer", False), ("layer", True)])
@pytest.mark.parametrize("axes", [1, 2])
def test_norm(put, kind, one_pass, axes):
    x, residual = normal(3, 5, K) + 1, normal(3, 5, K, seed=1)
    weight, bias = (normal(*x.shape[-axes:], seed=seed) for seed in (2, 3))
    over = {"axis": tuple(range(-axes, 0)), "keepdims": True}
    centred = as_float64(x + residual)
    if kind == "layer":
        centred -= centred.mean(**over)
    expected = centred / np.sqrt((centred**2).mean(**over) + 0.1) * weight + bias

    options = {"kind": kind, "one_pass": one_pass, "axes": axes, "epsilon": 0.1}
    y, total = ops.norm(put(x), put(weight), put(bias), residual=put(residual), **options)
    np.testing.assert_array_equal(as_float64(total), x + residual)
    assert relative_error(y, expected) < 1e-6


def test_a_layer_norm_keeps_its_digits_far_from_zero(put):
    x = normal(4, K) + 1000
    centred = as_float64(x) - as_float64(x).mean(axis=1, keepdims=True)
    expected = centred / centred.std(axis=1, keepdims=True)
    assert relative_error(ops.norm(put(x), kind="layer", epsilon=0), expected) < 1e-3


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("identity", lambda x: x),
        ("relu", lambda x: max(x, 0.0)),
        ("silu", lambda x: x / (1 + math.exp(-x))),
        ("gelu", lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: x / 2 * (1 + math.tanh(0.7978845608 * (x + 0.044715 * x**3)))),
    ],
)
def test_gated_activation(put, name, function):
    x = normal(3, 2 * K)
    gate, up = np.split(as_float64(x), 2, axis=1)
    expected = np.vectorize(function)(gate) * up
    assert relative_error(ops.gated_activation(put(x), name), expected) < 1e-6


@pytest.mark.parametrize("operation", [ops.norm, ops.gated_activation])
@pytest.mark.parametrize("scheme", ["w8a8-int8", "w8a8-fp8-block", "mxfp4", "nvfp4"])
def test_fusing_the_quantizer_changes_nothing(put, operation, scheme):
    x, to = put(normal(5, 2 * K).astype(np.float16)), activations_of(scheme)
    expected = restored(ops.quantize(operation(x), to))
    np.testing.assert_array_equal(restored(operation(x, to=to)), expected)


@pytest.mark.parametrize("to", [INT8, Quantizer(INT8, axis=2), activations_of("nvfp4")])
def test_a_token_covers_all_normalised_axes(put, to):
    x = put(normal(3, 5, K))
    found = ops.norm(x, axes=2, to=to)
    expected = ops.norm(x.reshape(3, 5 * K), to=getattr(to, "quantization", to))
    assert (found.shape, found.scales.shape) == ((3, 5 * K), expected.scales.shape)
    np.testing.assert_array_equal(restored(found), restored(expected))


def test_no_rows(put):
    assert ops.dequantize(ops.norm(put(normal(0, K)), to=FP8)).shape == (0, K)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.quantize(x, "int8"), "Quantizer.*'int8'"),
        (lambda x: ops.quantize(x, Quantization("int3")), "int3"),
        (lambda x: ops.quantize(x, Quantizer(INT8, axis=2)), "axis.*2"),
        (lambda x: ops.quantize(x, Quantizer(INT8, clamp=(3, -3))), "3.*-3"),
        (lambda x: ops.quantize(x, Quantizer(INT8, scale_layout="tiled")), "row_major.*'tiled'"),
        (lambda x: ops.quantize(x, Quantizer(INT8, zero_point=5)), "scale.*zero_point=5"),
        (lambda x: ops.quantize(x, Quantizer(INT8, reciprocal=True)), "reciprocal.*scale"),
        (lambda x: ops.quantize(x, Quantizer(INT8_TENSOR, scale=math.inf)), "inf"),
        (lambda x: ops.dequantize(x), "QuantizedTensor.*ndarray"),
        (lambda x: ops.dequantize(QuantizedTensor(INT8, x.astype(np.int8), x)), r"\[4, 1\].*33"),
        (lambda x: ops.norm(x, normal(32)), "33.*32|32.*33"),
        (lambda x: ops.norm(x, residual=x.astype(np.float16)), "float16"),
        (lambda x: ops.norm(x, kind="batch"), "rms, layer.*'batch'"),
        (lambda x: ops.gated_activation(x), "33"),
    ],
)
def test_refusals_name_the_values(call, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        call(normal(4, 33))
