import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import checkpoints
import narrowgauge
import oracles
from oracles import SCHEMES, normal, relative_error

pytestmark = pytest.mark.gpu

TOKENS = oracles.random_tokens(150, checkpoints.CUT_VOCABULARY)
N, K = 328, 576


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    if folder := os.environ.get("NARROWGAUGE_TEST_MODEL_CUT"):
        return Path(folder)
    return checkpoints.write_cut(tmp_path_factory.mktemp("cut"))


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full_size")
    return checkpoints.write_random(folder, checkpoints.SMOLLM2_SHAPE, torch.bfloat16)


def on_gpu(*shape, dtype=torch.bfloat16, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed)).to("cuda", dtype)


@pytest.mark.parametrize("name", ["cut", "full_size"])
def test_logits_match_transformers_to_bfloat16_accuracy(request, name):
    folder = request.getfixturevalue(name)
    exact = oracles.logits(oracles.load(folder), TOKENS)
    theirs = oracles.logits(oracles.load(folder, torch.bfloat16).cuda(), TOKENS)
    model = narrowgauge.load(folder)
    assert (model.device, model.dtype) == ("cuda:0", "bfloat16")
    assert relative_error(model.logits(TOKENS), exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize("name", ["llama-biases", "llama3-rope", "gpt2"])
def test_float32_logits_match_transformers(tiny, name):
    tokens = oracles.random_tokens(131, vocabulary=211)
    logits = narrowgauge.load(tiny(name), device="cuda", dtype="float32").logits(tokens)
    assert relative_error(logits, oracles.logits(oracles.load(tiny(name)), tokens)) < 1e-4


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_quantized_logits_are_as_accurate_as_on_the_cpu(cut, scheme):
    def logits(device, dtype):
        return narrowgauge.load(cut, device=device, scheme=scheme, dtype=dtype).logits(TOKENS)

    exact = logits("cpu", "float32")
    allowed = 2 * relative_error(logits("cpu", "bfloat16"), exact)
    assert relative_error(logits("cuda", "bfloat16"), exact) < allowed


@pytest.mark.parametrize("scheme", ["none", "w4a16"])
def test_float32_generation_equals_that_of_the_cpu(cut, scheme):
    def generate(device):
        model = narrowgauge.load(cut, device=device, scheme=scheme, dtype="float32")
        return model.generate(TOKENS[:50], max_tokens=30)

    assert generate("cuda") == generate("cpu")


@pytest.mark.parametrize("scheme", ["none", "w8a16", "w4a16", "w8a8-int8", "w8a8-fp8"])
def test_cached_generation_agrees_with_the_uncached_run(cut, scheme):
    """In bfloat16 the two round differently, so a near tie may go either way."""
    model, prompt = narrowgauge.load(cut, device="cuda", scheme=scheme), TOKENS[:50]
    tokens = model.generate(prompt, max_tokens=30)
    logits = model.logits(prompt + tokens)[len(prompt) - 1 : -1]
    shortfall = logits.max(axis=1) - logits[np.arange(30), tokens]
    assert (shortfall < logits.std(axis=1) / 2).all()
    assert np.median(shortfall) == 0


def test_a_seed_fixes_the_sample(cut):
    model = narrowgauge.load(cut, device="cuda")

    def sample(seed):
        options = {"temperature": 5, "top_k": 50, "top_p": 0.9}
        return model.generate(TOKENS[:9], max_tokens=20, seed=seed, **options)

    assert sample(1) == sample(1)
    assert sample(1) != sample(2)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linear_on_torch_tensors(scheme, dtype):
    weight, bias = narrowgauge.quantize(on_gpu(N, K, dtype=dtype), scheme), on_gpu(N, seed=1)
    layer = narrowgauge.Linear(weight, bias, device="cuda")
    # Hopper's FP8 tensor cores keep fewer bits of a partial sum than float32 has.
    tolerance = max(torch.finfo(dtype).eps, 2**-10 if "fp8" in scheme else 1e-5)
    for leading in [(1,), (2, 150)]:
        x = on_gpu(*leading, K, dtype=dtype, seed=2)
        y = layer(x)
        assert (y.device, y.dtype) == (x.device, dtype)
        assert relative_error(y, oracles.linear(x, weight, bias)) < tolerance


@pytest.fixture(scope="module")
def layer():
    return narrowgauge.Linear(narrowgauge.quantize(normal(N, K), "w8a8-int8"), device="cuda")


def test_linear_on_host_arrays(layer):
    x = on_gpu(5, K, dtype=torch.float16)
    np.testing.assert_array_equal(layer(x.cpu().numpy()), layer(x).cpu().numpy())


def test_linear_keeps_its_place_in_torchs_stream(layer):
    x = on_gpu(5, K)
    expected, late = layer(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        layer.prepare(5, x.dtype)
        torch.cuda._sleep(100_000_000)
        late.copy_(x)
        assert torch.equal(layer(late), expected)


@pytest.mark.parametrize("output", [None, torch.float32, "int32"])
def test_a_prepared_linear_can_be_captured(layer, output):
    x, stream, graph = on_gpu(70, K), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        layer.prepare(100, x.dtype, output)
    with torch.cuda.graph(graph, stream=stream):
        y = layer(x, output)
    x.copy_(on_gpu(70, K, seed=1))
    graph.replay()
    assert torch.equal(y, layer(x, output))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_on_an_unprepared_stream_says_what_to_do(layer):
    x, graph = on_gpu(5, K), torch.cuda.CUDAGraph()
    layer.prepare(5, x.dtype)
    refusal = pytest.raises(narrowgauge.InvalidArgument, match=r"graph\(g, stream=s\)")
    with torch.cuda.graph(graph), refusal:
        layer(x)


def test_a_graph_outlives_the_thread_that_captured_it(layer):
    x, stream, graph = on_gpu(70, K), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.stream(stream):
            layer.prepare(70, x.dtype)
        with torch.cuda.graph(graph, stream=stream):
            return layer(x)

    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(capture).result()
    graph.replay()
    assert torch.equal(y, layer(x))


def test_explain_knows_the_type_of_an_unquantized_weight():
    def kernel(dtype):
        weight = narrowgauge.quantize(on_gpu(N, K, dtype=dtype), "none")
        return narrowgauge.Linear(weight, device="cuda").explain(1, torch.bfloat16).kernel

    assert (kernel(torch.bfloat16), kernel(torch.float32)) == ("cuda.few_rows", "cuda.fma")
