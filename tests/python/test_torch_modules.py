"""`narrowgauge.torch.Linear` and `Moe`, called eagerly."""

import contextlib
import gc
import json
import re
import runpy
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.modules import module

import mixtures
import narrowgauge
import oracles
import torch_layers as layers
from narrowgauge import InvalidArgument, _core
from narrowgauge.torch import Linear, Moe, _workspaces
from narrowgauge.torch._attention import attention
from oracles import SCHEMES, relative_error
from torch_layers import EXPERTS, K, N, on_each_device, randn

ROOT = Path(__file__).parents[2]


@on_each_device
@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_matches_numpy(scheme, device):
    layer, x = layers.linear(scheme, device), randn(2, 5, K, device=device)
    expected = oracles.linear(x.flatten(0, 1), layers.weight(scheme), layer.bias)
    tolerance = 1e-5 if device == "cpu" or layer.scheme.activations is None else 2**-8
    assert relative_error(layer(x).flatten(0, 1), expected) < tolerance


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_view_gives_what_its_copy_gives(dtype, device):
    layer, wide = layers.linear(device=device), randn(6, 4, 2 * K + 1, device=device, dtype=dtype)
    views = [
        wide[..., 1 : K + 1],
        wide[..., 1::2],
        wide[::2, 1:, :K].transpose(0, 1),
        wide[0, 0, :K],
        wide[0, :1, :K].expand(3, K),
        wide[:0, :, :K],
        wide[:, :3, :K],
        wide[:, 2:3, None, :K],
        wide.flatten()[: 5 * K].view(K, 5).t(),
    ]
    for x in views:
        y = layer(x)
        assert (y.shape, y.dtype) == ((*x.shape[:-1], N), dtype)
        assert y.stride() == x.new_empty(y.shape).stride()
        torch.testing.assert_close(y, layer(x.clone(memory_format=torch.contiguous_format)))


@on_each_device
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_moe_follows_given_routes_and_skips_ids_out_of_range(id_type, device):
    experts, x = layers.experts(), randn(9, K, device=device)
    ids, weights = layers.routes(9, device=device)
    if id_type == torch.int64:
        ids[0, 0] = 2**32 + 1
    routes = ids.cpu().numpy(), weights.cpu().numpy()
    y = Moe(experts, device=device)(x, ids.to(id_type), weights)
    expected = mixtures.mixture(x.cpu().numpy(), experts, routes)
    assert relative_error(y, expected) < mixtures.tolerance(device)


@on_each_device
def test_moe_routes_itself_and_adds_the_shared_expert(device):
    layer, x = layers.moe(device=device), oracles.normal(9, K)
    router = mixtures.random_router(EXPERTS, K, layers.TOP_K)
    ids, are_clear = mixtures.choose(x, router)
    assert are_clear.all()
    expected = mixtures.mixture(x, layers.experts(), (ids, mixtures.weigh(x, router, ids)))
    gate = mixtures.sigmoid(x @ oracles.normal(K, seed=10) / K**0.5)
    expected += gate[:, None] * mixtures.expert(x, layers.experts(count=1, seed=30), 0)
    y = layer(torch.from_numpy(x).to(device))
    assert relative_error(y, expected) < mixtures.tolerance(device)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.linear()(randn(2, K + 1)), r"\[\.\.\., 128\], but has \[2, 129\]"),
        (lambda: layers.linear()(torch.tensor(1.0)), r"but has \[\]"),
        (lambda: layers.linear()(randn(2, K).double()), "but is torch.float64"),
        (lambda: layers.linear()(randn(2, K, device="meta")), "on meta, but the layer is on cpu"),
        (lambda: layers.linear()(randn(2, K).int()), "but is torch.int32"),
        (lambda: layers.linear()(freed(torch.ones(2, K))), "x has no memory"),
        (lambda: Linear(randn(N, K)), "expected a QuantizedWeight"),
        (lambda: Linear(layers.weight(), randn(N + 1)), "bias"),
        (lambda: Linear(layers.weight(), device="reference"), "not on reference"),
        (lambda: Linear(layers.weight(), math="quick"), "math must be one of"),
        (lambda: layers.linear().to("meta"), "not on meta"),
        (lambda: Moe(layers.experts())(randn(2, K)), "must be given its routes"),
        (lambda: layers.moe()(randn(2, K), layers.routes(2)[0]), "only one of them"),
        (lambda: layers.moe()(randn(2, K), *layers.routes(3)), r"\[3, 3\] and \[3, 3\]"),
        (lambda: layers.moe()(randn(2, K), randn(2, 3), randn(2, 3)), "int32 or int64"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_function_transforms_reach_the_operations(transform):
    x, heads = randn(2, 3, K), randn(2, 1, 2, 3, 16)

    def attend(x):
        return attention(*[x.reshape(-1, 2, 3, 16)] * 3).reshape(x.shape)

    for call, given in ((layers.linear(), x), (layers.moe(), x), (attend, heads)):
        torch.testing.assert_close(transform(call)(given), call(given))


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook(lambda _layer, _inputs, y: -y),
        lambda layer: layer.register_forward_pre_hook(lambda _layer, inputs: 2 * inputs[0]),
        lambda _: module.register_module_forward_hook(lambda _layer, _inputs, y: -y),
        lambda _: module.register_module_forward_pre_hook(lambda _layer, inputs: 2 * inputs[0]),
    ],
)
def test_a_call_runs_hooks_as_any_module_does(register):
    layer, x = layers.linear(), randn(3, K)
    plain = layer(x)
    with register(layer):
        assert torch.equal(layer(x), torch.nn.Module._call_impl(layer, x))
        assert not torch.equal(layer(x), plain)
    assert torch.equal(layer(x=x), plain)


def test_a_call_finds_whatever_stands_in_for_forward(monkeypatch):
    class Subclass(Linear):
        def forward(self, x):
            return "subclass"

    layer, compiled, x = layers.linear(), layers.linear(), randn(3, K)
    assert Subclass(layers.weight("w4a16"))(x) == "subclass"
    layer.forward = lambda x: "instance"
    assert layer(x) == "instance"

    compiled.compile(backend=lambda _graph, _inputs: lambda *_: (torch.ones(1),))
    assert compiled(x).tolist() == [1]
    monkeypatch.setattr(Linear, "forward", lambda self, x: "class")
    assert layers.linear()(x) == "class"


def test_a_call_goes_through_a_patch_of_all_modules_calls(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda self, x: "patched")
    assert layers.linear()(randn(3, K)) == "patched"


def test_a_wrapper_that_has_escaped_its_transform_is_refused():
    with pytest.raises(narrowgauge.InvalidArgument, match="no memory of its own"):
        layers.linear()(torch._to_functional_tensor(randn(3, K)))


def test_a_call_goes_through_a_base_that_follows_linear():
    class Wrapping(torch.nn.Module):
        def __call__(self, x):
            return "wrapped"

    class Both(Linear, Wrapping):
        pass

    assert Both(layers.weight("w4a16"))(randn(3, K)) == "wrapped"


@on_each_device
def test_each_result_has_the_leading_axes_of_its_own_input(device):
    layer, x = layers.linear(device=device), randn(6, K).to(device)
    flat = layer(x)
    for axes in ((2, 3), (2, 3), (3, 2), (6,), (1, 6), (6, 1)):
        y = layer(x.view(*axes, K))
        assert y.is_contiguous()
        assert torch.equal(y, flat.view(*axes, -1))


def test_a_new_thread_never_gets_the_workspace_of_an_ended_one():
    def in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_workspaces.on(torch.device("cpu")).current).result()

    assert len({in_new_thread() for _ in range(10)}) == 10


@on_each_device
def test_a_result_is_an_ordinary_tensor(device):
    layer, x = layers.linear(device=device), randn(3, K, device=device)
    with torch.inference_mode():
        assert layer(x).is_inference()
    y = layer(x)
    assert not y.is_inference()
    assert y.resize_(6, N).device == x.device


@on_each_device
def test_casts_leave_the_packed_memory_alone(device):
    model = torch.nn.Sequential(layers.moe(device=device), layers.linear(device=device))
    x = randn(3, K, device=device)
    expected, buffers = model(x), dict(model.named_buffers())
    for cast in (model.half, model.double, lambda: model.type(torch.bfloat16), model.share_memory):
        cast()
        assert all(buffers[name] is buffer for name, buffer in model.named_buffers())
        assert torch.equal(model(x), expected)
    assert (model[1].weight.dtype, model[1].bias.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.gpu
def test_moving_to_another_device_packs_again():
    model, x = torch.nn.Sequential(layers.moe(), layers.linear()), randn(3, K)
    gc.collect()
    expected, before = model(x), torch.cuda.memory_allocated()
    model.cuda()
    packed = [each for each in model.buffers() if each.dtype == torch.uint8]
    assert torch.cuda.memory_allocated() - before >= sum(each.nbytes for each in packed) > 0
    assert relative_error(model(x.cuda()), expected) < 1e-5
    assert torch.equal(model.cpu()(x), expected)


@on_each_device
def test_the_bias_is_the_layers_own_memory(device):
    layer, x = layers.linear(device=device), randn(3, K, device=device)
    layer.bias.zero_()
    assert torch.equal(layer(x), Linear(layers.weight(), device=device)(x))
    assert not layer.state_dict()["bias"].any()
    layer.bias.data = torch.ones_like(layer.bias)
    assert not layer.state_dict()["bias"].any()


@pytest.mark.parametrize("build", [layers.linear, layers.moe])
def test_buffers_may_be_copied_between_equal_layers(build):
    """As DistributedDataParallel and AveragedModel do, wherever the allocator has put each."""
    layer, x = build(), randn(3, K)
    for other in [build() for _ in range(8)]:
        for source, destination in zip(layer.buffers(), other.buffers(), strict=True):
            destination.copy_(source)
        assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize("build", [layers.linear, layers.moe])
def test_a_functional_call_runs_the_layer_whose_buffers_it_is_given(build):
    layer, other, x = build(), build(seed=5), randn(3, K)
    assert torch.equal(torch.func.functional_call(layer, dict(other.named_buffers()), x), other(x))


@on_each_device
def test_autocast_casts_the_input(device):
    x = randn(3, K, device=device)
    for layer in (layers.linear(device=device), layers.moe(device=device)):
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        assert torch.equal(y, layer(x.bfloat16()))


def test_forward_works_with_gradients_on_and_backward_says_why_not():
    x = randn(3, K).requires_grad_()
    ids, weights = layers.routes(3)
    for y in (layers.linear()(x), layers.moe()(x.detach(), ids, weights.requires_grad_())):
        with pytest.raises(narrowgauge.Error, match="no backward pass"):
            y.sum().backward()


def test_packed_weights_are_torchs_and_go_with_the_layer():
    layer = layers.linear("w8a16")
    assert N * K <= sum(buffer.nbytes for buffer in layer.buffers()) < 2 * N * K
    memory = weakref.ref(layer.packed_0)
    gc.disable()
    try:
        del layer
        assert memory() is None
    finally:
        gc.enable()


def test_a_layer_that_is_dropped_during_a_capture_is_freed_only_afterwards(monkeypatch):
    layer = layers.linear()
    memory = weakref.ref(layer.packed_0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        del layer
    assert memory() is not None
    layers.linear()
    assert memory() is None


@pytest.mark.gpu
def test_a_capture_survives_the_end_of_another_layer():
    layer, others = layers.linear(device="cuda"), [layers.moe(device="cuda")]
    x, graph = randn(3, K, device="cuda"), torch.cuda.CUDAGraph()
    expected = layer(x)
    with torch.cuda.graph(graph):
        others.clear()
        y = layer(x)
    graph.replay()
    assert torch.equal(y, expected)


@on_each_device
@pytest.mark.parametrize("build", [layers.linear, layers.moe])
def test_eight_threads_that_share_a_layer_get_the_single_threaded_result(build, device):
    layer = build("w8a8-int8", device)
    inputs = [randn(1 + 9 * index, K, device=device, seed=index) for index in range(8)]
    expected = [layer(x) for x in inputs]
    start = threading.Barrier(8, timeout=60)

    def agrees(index):
        start.wait()
        return all(torch.equal(layer(inputs[index]), expected[index]) for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(8)))


@pytest.mark.parametrize("operation", ["linear", "moe", "attention"])
def test_calls_release_the_gil(operation, monkeypatch):
    """Python never switches threads here, so another runs during a call only if that lets it."""
    x, heads = randn(256, K), randn(1, 2, 256, 32)
    owner, name, call = {
        "linear": (_core.HostedLinear, "run_if_plain", lambda: layers.linear()(x)),
        "moe": (_core, "run_moe", lambda: layers.moe()(x)),
        "attention": (
            _core.AttendCall,
            "run",
            lambda: torch.ops.narrowgauge.attention(heads, heads, heads),
        ),
    }[operation]
    native, gate, others = getattr(owner, name), threading.Lock(), []

    def repeat_until_another_thread_runs(*arguments):
        gate.release()
        results = []  # torch itself releases the GIL to free a tensor
        for _ in range(10_000):
            results.append(native(*arguments))
            if others:
                return results[-1]
        pytest.fail("no other thread ran")

    monkeypatch.setattr(owner, name, repeat_until_another_thread_runs)
    gate.acquire()
    other = threading.Thread(target=lambda: others.append(gate.acquire(timeout=60)))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        call()
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert others == [True]


@pytest.mark.parametrize("build", [layers.linear, layers.moe])
def test_streams_that_are_first_seen_in_a_capture_get_a_context_made_before(build, monkeypatch):
    """The CPU stands in for a GPU, with streams that are only numbers."""
    state = {"stream": 0, "capturing": False}
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state["capturing"])
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: state["stream"], raising=False
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    x, cpu = randn(40, K), torch.device("cpu")
    expected = build("w8a8-int8")(x)

    monkeypatch.setitem(_workspaces._devices, cpu, _workspaces._on_gpu(cpu))
    layer, scratch, empty = build("w8a8-int8"), [], _workspaces._empty_on

    def noted_empty(device, shape, strides, dtype):
        if dtype != torch.uint8:
            return empty(device, shape, strides, dtype)
        scratch.append(weakref.ref(memory := _workspaces.allocate(device, *shape).fill_(255)))
        return memory

    monkeypatch.setattr(_workspaces, "_empty_on", noted_empty)
    monkeypatch.setattr(_core, "Context", lambda *_, **__: pytest.fail("made during a capture"))
    for stream in range(33):
        state.update(stream=stream, capturing=True)
        assert torch.equal(layer(x), expected)
    assert scratch
    assert all(memory() is None for memory in scratch)
    state.update(stream=33)
    with pytest.raises(narrowgauge.DeviceError, match="run it once before the capture"):
        layer(x)


PROCESS = """
import os, re, sys
import narrowgauge
assert "torch" not in sys.modules
import numpy as np, torch, narrowgauge.torch

def threads_after_a_call(count):
    torch.set_num_threads(count)
    weight = narrowgauge.quantize(np.ones((2048, 1024), np.float32), "w8a16")
    global layer
    layer = narrowgauge.torch.Linear(weight)
    layer(torch.from_numpy(np.ones((64, 1024), np.float32)))
    return len(os.listdir("/proc/self/task"))

idle = len(os.listdir("/proc/self/task"))
assert threads_after_a_call(1) == idle
before = threads_after_a_call(3)
torch.ones(1 << 22).exp_()
assert len(os.listdir("/proc/self/task")) == before > idle
with open("/proc/self/maps") as maps:
    assert len(set(re.findall(r"/\\S*lib[gi]?omp\\S*", maps.read()))) == 1
"""


def test_a_process_shares_torchs_threads_and_ends_quietly_with_layers_alive():
    done = subprocess.run([sys.executable, "-c", PROCESS], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_example_runs():
    names = runpy.run_path(str(ROOT / "examples" / "quantize_torch_model.py"), run_name="__main__")
    assert 0 < names["error"] < 0.1
    assert torch.equal(names["restored"](names["x"]), names["model"](names["x"]))


@on_each_device
def test_the_benchmark_reports_each_call(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--device", device, "--rounds", "1", "--json"])
    runpy.run_path(str(ROOT / "benchmarks" / "torch_call_time.py"), run_name="__main__")
    assert len(json.loads(capsys.readouterr().out)["microseconds"]) == 9


def test_the_examples_of_the_manual_run():
    page = (ROOT / "docs" / "integrations.md").read_text(encoding="utf-8")
    section, names = page.partition("\n## PyTorch\n")[2].partition("\n## ")[0], {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), names)
    assert (names["swaps"].swapped, names["y"].shape) == (["0"], (8, 512))
