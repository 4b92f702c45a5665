"""LoRA and DoRA on a single layer."""

import dataclasses

import numpy as np
import peft
import pytest
import torch

import narrowgauge
import oracles
from narrowgauge import Adapter, AdapterPart, Linear, ops
from oracles import SCHEMES, as_float64, normal, relative_error

N, K, ROWS = 75, 288, 23
X, BIAS = normal(ROWS, K, seed=1), normal(N, seed=2)


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def part(rank, outputs=N, *, dora=False, seed=3, **options):
    a, b = normal(rank, K, seed=seed), normal(outputs, rank, seed=seed + 1)
    magnitudes = 20 * normal(outputs, seed=seed + 2) if dora else None
    return AdapterPart(a, b, scale=0.3, magnitudes=magnitudes, **options)


def formula(x, values, parts, base_input=None):
    """With `BIAS`. `base_input` is what the layer's own product makes of x."""
    values = as_float64(values)
    y = as_float64(x if base_input is None else base_input) @ values.T
    for each in parts:
        outputs = slice(each.first_output, each.first_output + len(each.b))
        change = each.scale * as_float64(each.b) @ as_float64(each.a)
        y[..., outputs] += as_float64(x) @ change.T
        if each.magnitudes is not None:
            lengths = np.linalg.norm(values[outputs] + change, axis=1)
            y[..., outputs] *= as_float64(each.magnitudes) / lengths
    return y + BIAS


def tolerance(device, scheme):
    """With quantized activations, a GPU may round weights to bfloat16."""
    return 2**-8 if device == "cuda" and narrowgauge.Scheme.named(scheme).activations else 1e-5


def layer_in(scheme, device="cpu"):
    weight = narrowgauge.quantize(normal(N, K), scheme)
    return Linear(weight, BIAS, device=device), weight.dequantize()


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("scheme", ["none", "w4a16"])
def test_matches_peft(device, scheme, dora):
    layer, values = layer_in(scheme, device)
    ours = part(6, dora=dora)
    model = torch.nn.Sequential(torch.nn.Linear(K, N))
    config = peft.LoraConfig(r=6, lora_alpha=6 * ours.scale, use_dora=dora, target_modules=["0"])
    [theirs] = peft.inject_adapter_in_model(config, model)
    theirs.base_layer.weight.data = torch.from_numpy(values)
    theirs.base_layer.bias.data = torch.from_numpy(BIAS)
    theirs.lora_A.default.weight.data = torch.from_numpy(ours.a)
    theirs.lora_B.default.weight.data = torch.from_numpy(ours.b)
    if dora:
        theirs.lora_magnitude_vector.default.weight.data = torch.from_numpy(ours.magnitudes)
    y = layer(X, adapters=Adapter(layer, ours))
    assert relative_error(y, theirs(torch.from_numpy(X))) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
def test_parts_of_unlike_ranks_over_any_scheme(device, scheme):
    layer, values = layer_in(scheme, device)
    parts = [
        part(3, 20, first_output=55, dora=True),
        part(17, 30, seed=7),
        part(0, 5, first_output=30, dora=True, seed=11),
    ]
    y = layer(X, adapters=Adapter(layer, *parts))
    expected = formula(X, values, parts, oracles.round_activations(X, scheme))
    assert relative_error(y, expected) < tolerance(device, scheme)
    np.testing.assert_array_equal(y[:, 35:55], layer(X)[:, 35:55])


def test_each_run_of_rows_has_its_own_adapter(device):
    layer, values = layer_in("w4a16", device)
    lora, dora, empty = part(4), part(9, dora=True, seed=7), part(0)
    adapters = {None: None} | {each: Adapter(layer, each) for each in (lora, dora, empty)}
    runs = [(2, lora), (3, None), (0, lora), (1, dora), (9, dora), (2, empty), (5, lora)]
    x = X[:22].reshape(2, 11, K)
    y = layer(x, adapters=[(rows, adapters[each]) for rows, each in runs]).reshape(22, N)

    plain = layer(x).reshape(22, N)
    for row, each in enumerate(each for rows, each in runs for _ in range(rows)):
        if each in (None, empty):
            np.testing.assert_array_equal(y[row], plain[row])
        else:
            assert relative_error(y[row], formula(X[row], values, [each])) < 1e-5


@pytest.mark.parametrize(("dtype", "epsilon"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
@pytest.mark.parametrize("rows", [1, ROWS])
def test_16_bit_types(device, dtype, epsilon, rows):
    layer, values = layer_in("w4a16", device)
    wide = part(5, dora=True)
    a, b, x = (torch.from_numpy(each).to(dtype) for each in (wide.a, wide.b, X[:rows]))
    narrow = dataclasses.replace(wide, a=a, b=b)
    for output in (dtype, torch.float32):
        y = layer(x, output, adapters=Adapter(layer, narrow))
        assert relative_error(y, formula(x, values, [narrow])) < epsilon


@pytest.mark.parametrize("scheme", ["w8a8-int8", "w8a8-fp8-tensor", "nvfp4"])
def test_a_quantized_input_is_dequantized_for_the_adapter(device, scheme):
    layer, values = layer_in(scheme, device)
    x = torch.from_numpy(X).to("cuda" if device == "cuda" else "cpu")
    dora = part(4, dora=True)
    y = layer(ops.quantize(x, layer.input_quantizer), adapters=Adapter(layer, dora))
    expected = formula(oracles.round_activations(X, scheme), values, [dora])
    assert relative_error(y, expected) < tolerance(device, scheme)


def test_input_multipliers_and_column_order_belong_to_the_weight(device):
    random = np.random.default_rng(0)
    codes = random.integers(-8, 8, (N, K), np.int8)
    scales = random.uniform(0.1, 0.3, (N, K // 32)).astype(np.float32)
    groups = random.permutation(np.arange(K, dtype=np.int32) // 32)
    multipliers = random.uniform(0.5, 2, K).astype(np.float32)
    scheme = narrowgauge.Scheme(narrowgauge.Quantization("int4", block=(1, 32)))
    weight = narrowgauge.QuantizedWeight(
        scheme, codes, scales, groups=groups, input_multipliers=multipliers
    )
    layer, dora = Linear(weight, BIAS, device=device), part(4, dora=True)
    expected = formula(X, codes * scales[:, groups] * multipliers, [dora])
    assert relative_error(layer(X, adapters=Adapter(layer, dora)), expected) < 1e-5


def test_dora_leaves_a_row_of_zeros_at_its_bias():
    layer = Linear(narrowgauge.quantize(np.zeros((N, K), np.float32), "none"), BIAS)
    y = layer(X, adapters=Adapter(layer, part(0, dora=True)))
    np.testing.assert_array_equal(y, np.broadcast_to(BIAS, y.shape))


def test_a_bias_and_a_part_may_be_float64_or_lists():
    weight, usual = narrowgauge.quantize(normal(N, K), "none"), part(4, dora=True)
    wide = dataclasses.replace(
        usual, a=as_float64(usual.a), b=usual.b.tolist(), magnitudes=as_float64(usual.magnitudes)
    )
    layer, listed = Linear(weight, BIAS), Linear(weight, BIAS.tolist())
    expected = layer(X, adapters=Adapter(layer, usual))
    np.testing.assert_array_equal(listed(X, adapters=Adapter(listed, wide)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": normal(K, 4)}, r"a must have the shape \[rank, 288\], got \[288, 4\]"),
        ({"b": normal(N, 5)}, r"b must have the shape \[outputs, 4\], got \[75, 5\]"),
        ({"b": np.ones((N, 4), np.int8)}, "b must be float32, float16 or bfloat16, got int8"),
        ({"b": np.full((N, 4), np.nan, np.float32)}, "b must be finite"),
        ({"magnitudes": normal(N, 1)}, r"magnitudes must have the shape \[75\]"),
        ({"scale": float("inf")}, "scale must be finite"),
        ({"first_output": 1}, "within the layer's 75, got 75 from 1 on"),
        ({"first_output": -1}, "from -1 on"),
    ],
)
def test_a_bad_part_is_refused(changes, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        Adapter(layer_in("none")[0], dataclasses.replace(part(4), **changes))


def test_bad_uses_are_refused():
    layer = Linear(narrowgauge.quantize(normal(N, K), "w8a8-int8"))
    adapter = Adapter(layer, part(4))
    for call, message in [
        (lambda: Adapter(layer), "at least one part"),
        (lambda: Adapter(layer, part(1, 9), part(1, 9, first_output=8)), "got output 8 again"),
        (lambda: Adapter(layer, X), "must be an AdapterPart"),
        (lambda: Adapter(X, part(4)), "needs a Linear"),
        (lambda: layer(X, adapters=[(22, adapter)]), "must cover the 23 rows of x, got 22"),
        (lambda: layer(X, adapters=[(24, adapter), (-1, None)]), "got 24 in run 0"),
        (lambda: layer(X, adapters=[adapter]), "pairs of a number of rows"),
        (lambda: layer(X, adapters=[(23, [adapter])]), "and an Adapter or None"),
        (lambda: layer(X, "int32", adapters=adapter), "with an adapter, y must be float32"),
        (lambda: adapter.prepare(1, "float32", "int32"), "with an adapter, the type of y"),
    ]:
        with pytest.raises(narrowgauge.InvalidArgument, match=message):
            call()
