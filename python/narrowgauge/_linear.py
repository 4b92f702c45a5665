"""Quantized weights, and the layer that multiplies by one."""

import dataclasses
import threading
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

from narrowgauge import _arrays, _core, _options
from narrowgauge._errors import DeviceError, InvalidArgument

Array = TypeVar("Array")


class QuantizedWeight:
    """The codes and scales of a matrix `[N, K]`. Made by `quantize`."""

    def __init__(self, weight: _core.QuantizedWeight) -> None:
        self._weight = weight

    @property
    def scheme(self) -> str:
        return self._weight.scheme.name

    @property
    def shape(self) -> tuple[int, int]:
        return self._weight.out_features, self._weight.in_features

    def dequantize(self) -> npt.NDArray[np.float32]:
        """The values that the codes stand for."""
        return _arrays.to_numpy(_core.dequantize(self._weight))

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={self.shape}, scheme={self.scheme!r})"


def quantize(
    weight: Any, scheme: str, *, group_size: int | None = None, weight_only: bool = False
) -> QuantizedWeight:
    """Rounds a float32, float16 or bfloat16 matrix `[N, K]` to the nearest codes of a scheme.

    `group_size` is the number of inputs that share a scale: a multiple of 32, or 0 for a whole row.
    `weight_only` leaves activations unquantized, whatever the scheme.
    """
    native_scheme = _options.make_scheme(scheme, group_size, weight_only)
    return QuantizedWeight(_core.quantize(_arrays.host_view(weight), native_scheme))


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """Which kernel a call gets, and why each that is tried before it said no."""

    kernel: str
    stages_input: bool
    """Whether the input is first normalised, quantized or aligned in a pass of its own."""
    refusals: dict[str, str]


def kernel_choice(choice: _core.KernelChoice) -> KernelChoice:
    refusals = {refusal.kernel: refusal.reason for refusal in choice.refusals}
    return KernelChoice(choice.kernel, choice.stages_input, refusals)


def _refuse_if_capturing(device: _core.Device) -> None:
    """For when a call needs memory or a kernel, neither of which a capture can get."""
    if _arrays.is_capturing(device):
        raise InvalidArgument(
            "to be captured, a call must be prepared on the capturing thread and stream: run "
            "layer.prepare(max_rows, dtype) under torch.cuda.stream(s), and then capture with "
            "torch.cuda.graph(g, stream=s)"
        )


class _Contexts(threading.local):
    """Scratch belongs to one stream of one thread, and all layers there share it."""

    def __init__(self) -> None:
        self._contexts: dict[tuple[str, int, int | None], _core.Context] = {}

    def current(self, device: _core.Device, threads: int) -> _core.Context:
        stream = _arrays.current_stream(device)
        key = (device.name, threads, stream)
        if key not in self._contexts:
            _refuse_if_capturing(device)
            self._contexts[key] = _core.Context(device, threads, stream)
        return self._contexts[key]


_contexts = _Contexts()


class Linear:
    """y = x Wᵀ + bias, on a weight that is packed for one device. Threads may share a layer.

    On a GPU, calls are queued on torch's current stream, or without torch on the default stream.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Any = None,
        *,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        if not isinstance(weight, QuantizedWeight):
            raise InvalidArgument(
                f"Linear takes the result of quantize(), not a {type(weight).__name__}"
            )
        self._device = _core.Device.named(str(device))
        self._threads = _options.thread_count(threads)
        self._scheme = weight._weight.scheme
        # A captured graph uses a context's scratch even after the context's thread has ended.
        self._prepared: set[_core.Context] = set()
        native_bias = None if bias is None else _arrays.host_view(bias)
        self._layer = _core.Linear(weight._weight, self._device, native_bias)

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def out_features(self) -> int:
        return self._layer.out_features

    @property
    def in_features(self) -> int:
        return self._layer.in_features

    def __call__(self, x: Array) -> Array:
        """Maps `[..., K]` to `[..., N]`, in an array of the kind, type and device of `x`.

        `x` is float32, float16 or bfloat16, from NumPy or anything with DLPack. If it is on the
        host and the layer on a GPU, it is copied there and the result is copied back.
        """
        context = self._context()
        source = _arrays.view(x)
        shape = [*source.shape[:-1], self.out_features]
        try:
            y = _arrays.write_like(x, shape, context, lambda y: self._forward(context, source, y))
        except DeviceError:
            _refuse_if_capturing(self._device)
            raise
        return cast(Array, y)

    def prepare(self, max_rows: int, dtype: object) -> None:
        """Compiles kernels and reserves scratch for this thread and the current stream.

        After it, calls on up to `max_rows` rows of `dtype` can be captured in a CUDA graph on that
        stream: `torch.cuda.graph(graph, stream=stream)`. The layer must outlive the graph.
        """
        rows = _options.integer("max_rows", max_rows)
        context = self._context()
        self._layer.prepare(context, rows, _options.dtype_name(dtype))
        if not self._device.is_host:
            self._prepared.add(context)

    def explain(self, rows: int, dtype: object) -> KernelChoice:
        """The kernel that a call on so many rows of `dtype` gets."""
        count, name = _options.integer("rows", rows), _options.dtype_name(dtype)
        return kernel_choice(self._layer.explain(self._context(), count, name))

    def __repr__(self) -> str:
        return (
            f"Linear(in_features={self.in_features}, out_features={self.out_features}, "
            f"scheme={self._scheme.name!r}, device={self.device!r})"
        )

    def _context(self) -> _core.Context:
        return _contexts.current(self._device, self._threads)

    def _forward(self, context: _core.Context, x: _core.Tensor, y: _core.Tensor) -> None:
        if self._device.is_host or not x.device.is_host:
            self._layer.forward(context, x, y)
            return
        device_x = context.allocate(x.dtype, x.shape)
        device_y = context.allocate(y.dtype, y.shape)
        context.copy(x, device_x)
        self._layer.forward(context, device_x, device_y)
        context.copy(device_y, y)
