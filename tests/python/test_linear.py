import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowgauge
import oracles
from oracles import SCHEMES, normal, relative_error

N, K = 75, 576


@pytest.fixture(scope="module")
def weight():
    return narrowgauge.quantize(normal(N, K), "w4a16")


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("leading", [(), (1,), (3, 5), (130,)])
def test_matches_float64(device, scheme, leading):
    weight = narrowgauge.quantize(normal(N, K), scheme)
    bias, x = normal(N, seed=1), normal(*leading, K, seed=2)
    y = narrowgauge.Linear(weight, bias, device=device)(x)
    assert relative_error(y, oracles.linear(x, weight, bias)) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_input_with_float32_output(scheme, dtype):
    """Such input often falls on a tie, where the form of a quantizer's arithmetic shows."""
    weight, x = narrowgauge.quantize(normal(N, K), scheme), normal(300, K, seed=2).astype(dtype)
    assert (
        relative_error(narrowgauge.Linear(weight)(x, "float32"), oracles.linear(x, weight)) < 1e-5
    )


@pytest.mark.parametrize(
    ("convert", "epsilon"),
    [
        (lambda x: x.astype(np.float16), 2**-10),
        (lambda x: x.astype(ml_dtypes.bfloat16), 2**-7),
        (torch.from_numpy, 1e-5),
        (lambda x: torch.from_numpy(x).requires_grad_(), 1e-5),
        (lambda x: torch.from_numpy(x).half(), 2**-10),
        (lambda x: torch.from_numpy(x).bfloat16(), 2**-7),
    ],
)
def test_returns_the_kind_of_array_that_it_is_given(weight, convert, epsilon):
    x = convert(normal(4, K, seed=1))
    y = narrowgauge.Linear(weight)(x)
    assert (type(y), y.dtype) == (type(x), x.dtype)
    assert relative_error(y, oracles.linear(x, weight)) < epsilon


class ForeignArray:
    """Of a library that offers nothing but the array API's DLPack functions."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __array_namespace__(self):
        return ForeignArray

    @staticmethod
    def from_dlpack(array):
        return ForeignArray(np.from_dlpack(array))


def test_takes_anything_with_dlpack(weight):
    layer, x = narrowgauge.Linear(weight), normal(4, K)
    np.testing.assert_array_equal(layer(ForeignArray(x)).values, layer(x))


def test_strides_do_not_change_the_result(weight):
    layer, x = narrowgauge.Linear(weight), normal(6, 2 * K)
    for view in (x[:, 1 : K + 1], x[::-1, ::2], np.broadcast_to(x[0, :K], (6, K))):
        np.testing.assert_array_equal(layer(view), layer(view.copy()))


def test_no_rows(weight):
    layer = narrowgauge.Linear(weight)
    assert layer(normal(0, K)).shape == (0, N)
    assert layer(torch.zeros(2, 0, K)).shape == (2, 0, N)


def test_threads_may_share_a_layer():
    layer = narrowgauge.Linear(narrowgauge.quantize(normal(N, K), "w8a8-int8"), threads=1)
    inputs = [normal(rows, K, seed=rows) for rows in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(layer, inputs), strict=True):
            np.testing.assert_array_equal(y, layer(x))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_may_use_threads_after_its_parent(weight):
    layer, x = narrowgauge.Linear(weight, threads=2), normal(130, K)
    expected = layer(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(layer(x), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    np.testing.assert_array_equal(layer(x), expected)


def test_explains_its_choice_of_kernel(weight):
    layer = narrowgauge.Linear(weight)
    layer.prepare(4096, np.float32)
    few, many = layer.explain(1, "float32"), layer.explain(4096, torch.float32)
    assert (few.kernel, many.kernel) == ("cpu.few_rows", "cpu.many_rows")
    assert "rows" in many.refusals[few.kernel]


def test_bad_arguments(weight):
    with pytest.raises(narrowgauge.InvalidArgument, match=r"576.*577"):
        narrowgauge.Linear(weight)(normal(2, K + 1))
    with pytest.raises(narrowgauge.InvalidArgument, match="bias"):
        narrowgauge.Linear(weight, normal(N + 1))
    with pytest.raises(narrowgauge.InvalidArgument, match="tpu"):
        narrowgauge.Linear(weight, device="tpu")
    with pytest.raises(narrowgauge.InvalidArgument, match=r"QuantizedWeight.*not a ndarray"):
        narrowgauge.Linear(normal(N, K))
    with pytest.raises(narrowgauge.InvalidArgument, match="1 and 1024"):
        narrowgauge.Linear(weight, threads=1025)
    with pytest.raises(narrowgauge.InvalidArgument, match="float16, bfloat16, but is 'auto'"):
        narrowgauge.Linear(weight).prepare(1, "auto")
