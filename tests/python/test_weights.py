import numpy as np
import pytest

import narrowgauge
import rounding
from narrowgauge import weights
from oracles import SCHEMES, as_float64, normal


def test_the_mixed_input_layout():
    k, n = np.indices((64, 16))
    codes = ((k + 3 * n) % 16 - 8).astype(np.int8)
    data = weights.to_mixed_input_layout(codes, "int4")
    assert data.tobytes()[:8].hex(" ") == "80 80 91 91 a2 a2 b3 b3"
    assert data.tobytes()[32:36].hex(" ") == "b3 b3 c4 c4"
    np.testing.assert_array_equal(as_float64(weights.from_mixed_input_layout(data, "int4")), codes)


@pytest.mark.parametrize(
    ("packing", "word", "count"),
    [("bits4", 0x76543210, 8), ("awq", 0x75316420, 8), ("bits8", 0x03020100, 4)],
)
def test_words(packing, word, count):
    codes = weights.unpack_int32(np.int32([word]), packing)
    assert codes.tolist() == list(range(count))
    assert weights.pack_int32(codes, packing).tolist() == [word]


def test_unsigned_codes_and_zeros():
    codes = np.uint8([0, 8, 15])
    assert weights.to_signed(codes, 4).tolist() == [-8, 0, 7]
    assert weights.zero_offsets(codes, np.float16([1, 2, 3]), 4).tolist() == [8, 0, -21]


@pytest.mark.parametrize(
    ("layout", "size", "places"),
    [
        ("swizzled_128x4", 2048, {(33, 1): 21, (129, 4): 1552}),
        ("swizzled_8x4", 1088, {(33, 1): 261, (129, 4): 1060}),
    ],
)
def test_swizzles(layout, size, places):
    scales = np.random.default_rng(0).integers(1, 255, (130, 5), np.uint8)
    flat = weights.swizzle_scales(scales, layout)
    assert (flat.shape, np.count_nonzero(flat)) == ((size,), scales.size)
    assert all(flat[offset] == scales[place] for place, offset in places.items())
    np.testing.assert_array_equal(weights.unswizzle_scales(flat, layout, scales.shape), scales)


@pytest.mark.parametrize(("tile", "block"), [(128, 32), (64, 16)])
def test_the_row_shuffle(tile, block):
    matrix, row, ways = normal(64, 3), np.arange(64), block // 8
    shuffled = weights.shuffle_rows(matrix, epilogue_tile=tile)
    places = block * (row // block) + 8 * (row % ways) + row % block // ways
    np.testing.assert_array_equal(shuffled[places], matrix)
    np.testing.assert_array_equal(weights.unshuffle_rows(shuffled, epilogue_tile=tile), matrix)


@pytest.mark.parametrize(("element", "reach"), [("int8", 128), ("int4", 8)])
def test_experts_per_channel(element, reach):
    experts = normal(2, 5, 33)
    codes, scales = weights.quantize_per_channel(experts, element)
    np.testing.assert_array_equal(scales, np.abs(experts).max(axis=-1) / reach)
    expected = np.rint(experts / scales[..., None]).clip(-reach, reach - 1)
    np.testing.assert_array_equal(as_float64(codes), expected)


def test_experts_in_fp8():
    experts = normal(2, 5, 33)
    codes, scales = weights.quantize_fp8_rowwise(experts, clamp=(-2, 2))
    np.testing.assert_array_equal(scales, np.abs(experts.clip(-2, 2)).max(axis=-1) / 448)
    expected = rounding.cast(experts.clip(-2, 2) / scales[..., None], rounding.E4M3)
    np.testing.assert_array_equal(as_float64(codes), expected)


def test_head_major_qkv():
    bias = normal(2 * 3 * 4)
    expected = bias.reshape(2, 3, 4).swapaxes(0, 1).ravel()
    np.testing.assert_array_equal(weights.reorder_head_major_qkv(bias, heads=2), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_reshaping_keeps_the_values(scheme):
    gate, up = (narrowgauge.quantize(normal(256, 256, seed=seed), scheme) for seed in (0, 1))
    a, b = gate.dequantize(), up.dequantize()
    for weight, expected in [
        (weights.join([gate, up]), np.vstack([a, b])),
        (weights.pad(gate, (260, 300)), np.pad(a, [(0, 4), (0, 44)])),
        (weights.column_parallel_shard(gate, 1, 2), a[128:]),
        (weights.row_parallel_shard(gate, 1, 2), a[:, 128:]),
    ]:
        np.testing.assert_array_equal(weight.dequantize(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: weights.pad(normal(4, 5), (3, 5)), r"\[4, 5\].*\[3, 5\]|\[3, 5\].*\[4, 5\]"),
        (lambda: weights.pack_int32(np.full(8, 16, np.uint8)), "16"),
        (lambda: weights.unpack_int32(np.int32([0]), "gptq"), "awq.*'gptq'"),
        (lambda: weights.to_mixed_input_layout(np.full((64, 16), 9, np.int8), "int4"), "9"),
        (lambda: weights.to_mixed_input_layout(np.ones((64, 16), np.uint8), "int4"), "to_signed"),
        (lambda: weights.reorder_head_major_qkv(normal(25), 2), "25"),
    ],
)
def test_refusals_name_the_values(call, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        call()
