"""`torch.ops.narrowgauge` under opcheck, the compiler and CUDA graphs."""

import gc

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgauge
import oracles
import torch_layers as layers
from narrowgauge import InvalidArgument, QuantizedTensor, Scheme
from rounding import ACTIVATIONS
from torch_layers import K, N, on_each_device, randn

ops = torch.ops.narrowgauge


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Block(torch.nn.Module):
    """Uses every operation."""

    def __init__(self, device="cpu", seed=0, scheme="w4a16"):
        super().__init__()
        self.project = layers.linear(scheme, device, rows=K, seed=seed)
        self.moe = layers.moe(scheme, device, seed=seed)

    def forward(self, x, mask, ids, weights):
        (normed,) = ops.norm(x)
        heads = self.project(normed).unflatten(-1, (4, -1)).transpose(1, 2)
        mixed = ops.attention(heads, heads[:, :2], heads[:, 2:], mask, is_causal=True)
        normed, x = ops.norm(mixed.transpose(1, 2).flatten(2), None, None, x, kind="layer")
        y = self.moe(self.moe(normed), ids, weights)
        return y, x, *ops.quantize(y, "w8a8-int8")


def block_inputs(batch, tokens, device="cpu", dtype=torch.float32, seed=1):
    x = randn(batch, tokens, K, device=device, dtype=dtype, seed=seed)
    mask = randn(batch, 1, 1, tokens, device=device, seed=seed) > -1
    return x, mask, *layers.routes(batch, tokens, device=device)


def assert_all_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def samples(device):
    linear, moe = layers.linear(device=device), layers.moe(device=device)
    x, vector = randn(3, 5, K, device=device), randn(K, device=device)
    query, key = (
        randn(2, 5, 4, 16, device=device).transpose(1, 2),
        randn(2, 2, 7, 16, device=device),
    )
    bias = randn(2, 4, 5, 7, device=device)
    coded, codes = layers.linear("w8a8-int8", device), ops.quantize(x, "w8a8-int8")
    return {
        "prequantized": (ops.linear_prequantized, (codes, coded.handle, N, torch.half), {}),
        "linear": (ops.linear, (x.transpose(0, 1), linear.handle, N), {}),
        "moe": (ops.moe, (x, moe.handle), {}),
        "moe routed": (ops.moe, (x, moe.handle, *layers.routes(3, 5, device=device)), {}),
        "quantize": (ops.quantize, (x, "w8a8-int8"), {}),
        "quantize blocks": (ops.quantize, (x, "nvfp4"), {}),
        "norm": (ops.norm, (x, vector), {}),
        "norm fused": (ops.norm, (x, vector, vector, x), {"kind": "layer", "scheme": "w8a8-fp8"}),
        "attention": (ops.attention, (query, key, key[..., :8]), {"is_causal": True}),
        "attention biased": (ops.attention, (query, key, key, bias, vector[:4]), {"softcap": 3.0}),
    }


@on_each_device
@pytest.mark.parametrize("name", samples("cpu"))
def test_opcheck(name, device):
    operation, arguments, keywords = samples(device)[name]
    assert set(torch.library.opcheck(operation, arguments, keywords).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", samples("cpu"))
def test_no_operation_gives_a_gradient_silently(name):
    operation, (x, *arguments), keywords = samples("cpu")[name]
    (x if isinstance(x, torch.Tensor) else x[-1]).requires_grad_()
    y = operation(x, *arguments, **keywords)
    floats = y if isinstance(y, torch.Tensor) else y[-1]
    with pytest.raises(narrowgauge.Error, match="no backward pass"):
        floats.sum().backward()


@pytest.mark.parametrize("name", [name for name in samples("cpu") if name[:8] != "quantize"])
def test_an_argument_on_the_meta_device_is_refused(name):
    operation, (x, second, *arguments), keywords = samples("cpu")[name]
    with pytest.raises(InvalidArgument, match="is on meta, but the first is on cpu"):
        operation(x, second.to("meta"), *arguments, **keywords)


@on_each_device
@pytest.mark.parametrize("scheme", ACTIVATIONS)
def test_quantize_rounds_as_the_scheme_says_and_its_fake_agrees(scheme, device):
    x = randn(6, 256, device=device)
    parts = ops.quantize(x, scheme)
    outer = parts[2] if len(parts) == 3 else None
    tensor = QuantizedTensor(Scheme.named(scheme).activations, *parts[:2], outer_scales=outer)
    values = narrowgauge.ops.dequantize(tensor)
    assert oracles.relative_error(values, oracles.round_activations(x, scheme)) < 1e-6
    fakes = ops.quantize(x.to("meta"), scheme)
    assert [(each.shape, each.dtype) for each in fakes] == [(y.shape, y.dtype) for y in parts]


@on_each_device
def test_norm_matches_torch(device):
    x, residual, weight, bias = (
        randn(*shape, device=device, seed=seed)
        for seed, shape in enumerate([(5, K), (5, K), (K,), (K,)])
    )
    functional = torch.nn.functional
    (y,) = ops.norm(x, weight, epsilon=0.1)
    torch.testing.assert_close(y, functional.rms_norm(x, [K], weight, 0.1))
    y, total = ops.norm(x, weight, bias, residual, kind="layer")
    torch.testing.assert_close(y, functional.layer_norm(x + residual, [K], weight, bias))
    assert torch.equal(total, x + residual)


@on_each_device
@pytest.mark.parametrize("scheme", ["w8a8-int8", "w8a8-fp8-tensor", "mxfp4", "nvfp4"])
def test_a_norm_hands_a_layer_its_input_quantized(scheme, device):
    layer, x = layers.linear(scheme, device), randn(2, 3, K, device=device)
    y = ops.linear_prequantized(ops.norm(x, scheme=scheme), layer.handle, N, x.dtype)
    assert oracles.relative_error(y, layer(*ops.norm(x))) < (1e-5 if device == "cpu" else 2**-8)
    with pytest.raises(InvalidArgument, match=r"Linear|codes"):
        ops.linear_prequantized(ops.quantize(x, "mxfp8"), layer.handle, N, x.dtype)


def test_no_handle_lies_where_an_earlier_one_did():
    layer, addresses = layers.linear(), set()
    state = layer.state_dict()
    for _ in range(20):
        layer.load_state_dict(state)
        addresses.add(layer.handle.data_ptr())
    assert len(addresses) == 20
    assert all(address % 16 == 0 for address in addresses)


def test_a_handle_keeps_its_layer_alive_and_its_copy_does_not():
    layer, x = layers.linear(), randn(3, K)
    expected, handle, copy = layer(x), layer.handle, layer.handle.clone()
    del layer
    assert torch.equal(ops.linear(x, handle, N), expected)
    assert torch.equal(ops.linear(x, copy, N), expected)
    with pytest.raises(InvalidArgument, match="out_features is 73, but the layer has 72"):
        ops.linear(x, handle, N + 1)
    with pytest.raises(InvalidArgument, match=r"that of a narrowgauge\.torch\.Moe"):
        ops.moe(x, handle)
    del handle
    gc.collect()
    with pytest.raises(InvalidArgument, match="which lives in this process"):
        ops.linear(x, copy, N)


def test_one_graph_serves_every_block_and_every_shape():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for seed, shape in enumerate([(2, 5), (3, 17), (6, 40)]):
        block, inputs = Block(seed=seed), block_inputs(*shape)
        compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
        assert_all_equal(compiled(*inputs), block(*inputs))
    assert len(graphs) == 1


@on_each_device
def test_inductor_compiles_a_layer_that_is_then_loaded_anew(device):
    layer, other = layers.linear(device=device), layers.linear(device=device, seed=5)
    compiled, x = torch.compile(layer, fullgraph=True, dynamic=True), randn(3, K, device=device)
    assert torch.equal(compiled(x), layer(x))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(compiled(x[:2]), other(x[:2]))


def test_the_compiler_goes_straight_to_a_layers_forward():
    """Else each step of a compiled model checks guards on the way there, for every layer."""
    traced = torch._dynamo.explain(torch.nn.Sequential(layers.linear()))(randn(3, K))
    guarded = " ".join(guard.name for guard in traced.out_guards)
    assert "handle" in guarded
    assert "__call__" not in guarded
    assert "_call_impl" not in guarded


def test_a_compiled_model_runs_a_layers_hooks():
    layer, x = layers.linear(), randn(3, K)
    expected = -layer(x)
    layer.register_forward_hook(lambda _layer, _inputs, y: -y)
    compiled = torch.compile(torch.nn.Sequential(layer), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), expected)


def test_a_call_that_is_traced_step_by_step_does_not_take_the_eager_way():
    layer, x = layers.linear(), randn(3, K)
    compiled = torch.compile(lambda x: layer.__call__(x), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), layer(x))


def test_a_compiled_model_runs_under_autocast_and_with_gradients_on():
    model = torch.nn.Sequential(torch.nn.LayerNorm(K), layers.linear())
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), randn(3, K)
    with torch.autocast("cpu", torch.bfloat16):
        y = compiled(x)
        assert_all_equal(y, model(x))
    assert y.dtype == torch.bfloat16
    with pytest.raises(narrowgauge.Error, match="no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: torch.export.export(layer, (x,)).module(),
        lambda layer, x: make_fx(layer)(x),
        lambda layer, _: torch.fx.symbolic_trace(torch.nn.Sequential(layer)),
        pytest.param(torch.jit.trace, marks=pytest.mark.filterwarnings("ignore:.*deprecated")),
    ],
)
def test_tracers_see_the_operation(trace):
    layer, other = layers.linear(), randn(3, K, seed=2)
    assert torch.equal(trace(layer, randn(3, K))(other), layer(other))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8-fp8-tensor"])
@pytest.mark.parametrize("tokens", [1, 48])
def test_a_graph_is_captured_on_a_new_stream_with_no_preparation(tokens, scheme):
    block = Block("cuda", scheme=scheme)
    inputs = block_inputs(2, tokens, "cuda", torch.bfloat16)
    block(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        outputs = block(*inputs)
    for seed in (2, 3):
        fresh = block_inputs(2, tokens, "cuda", torch.bfloat16, seed)
        for static, values in zip(inputs, fresh, strict=True):
            static.copy_(values)
        graph.replay()
        assert_all_equal(outputs, block(*fresh))


@pytest.mark.gpu
def test_reduce_overhead_records_and_replays():
    block = Block("cuda", scheme="w8a8-int8")
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    with torch.no_grad():
        for seed in range(4):
            inputs = block_inputs(2, 24, "cuda", torch.bfloat16, seed)
            assert_all_equal(compiled(*inputs), block(*inputs))
        for seed in (1, 2):
            block.load_state_dict(Block(seed=seed, scheme="w8a8-int8").state_dict())
        assert_all_equal(compiled(*inputs), block(*inputs))
    assert counters["cudagraph_skips"] == skips


@pytest.mark.gpu
def test_calls_run_on_the_current_stream():
    layer, values = layers.linear(device="cuda"), randn(3, K, device="cuda")
    expected, x = layer(values), torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        layer(x)
        torch.cuda._sleep(100_000_000)
        assert torch.equal(layer(x.copy_(values)), expected)
