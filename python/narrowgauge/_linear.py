"""The layer that multiplies by a quantized weight."""

import dataclasses
import functools
from math import prod
from typing import Any, TypeVar, overload

from narrowgauge import _arrays, _contexts, _core, _values
from narrowgauge._activations import QuantizedTensor, Quantizer
from narrowgauge._adapter import Adapters, adapter_runs
from narrowgauge._errors import DeviceError
from narrowgauge._scheme import Quantization
from narrowgauge._weight import QuantizedWeight, unwrap
from narrowgauge.distributed import Group, Parallel, in_step

Array = TypeVar("Array")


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
        math: str = "exact",
        threads: int | None = None,
        input_ranks: Group | None = None,
    ) -> None:
        """With `input_ranks`, K is split among those; see docs/parallel.md.

        The weight is then this rank's `row_parallel_shard`, and `x` the matching columns. Every
        rank gives the whole bias, and gets the whole result.
        """
        self._device = _core.Device.named(str(device))
        self._threads = _values.thread_count(threads)
        self._scheme = unwrap(weight).scheme
        # A captured graph uses a context's scratch even after the context's thread has ended.
        self._prepared: set[_core.Context] = set()
        native_bias = _arrays.optional_parameter("bias", bias)
        native_math = _values.choice("math", math, _core.Math)
        ranks = _values.optional_native("input_ranks", input_ranks, Group)
        self._layer = _core.Linear(unwrap(weight), self._device, native_bias, native_math, ranks)
        self._parallel = None if input_ranks is None else Parallel(tensor=input_ranks)

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def out_features(self) -> int:
        return self._layer.out_features

    @property
    def in_features(self) -> int:
        return self._layer.in_features

    @property
    def input_quantizer(self) -> Quantizer | None:
        """Makes the very input that the layer would make of floats. None if it takes only those."""
        form = self._layer.input_form()
        if form is None:
            return None
        static = form.options.scale
        return Quantizer(
            Quantization._of(form.format.quantization),
            scale_layout=form.format.scale_layout.name,
            scale=static.value if static else None,
            zero_point=static.zero_point if static else 0,
            sums="float32" if form.needs_sums else None,
        )

    @overload
    def __call__(
        self, x: QuantizedTensor, dtype: object = None, *, adapters: Adapters = None
    ) -> Any: ...
    @overload
    def __call__(self, x: Array, dtype: object = None, *, adapters: Adapters = None) -> Array: ...
    def __call__(self, x: Any, dtype: object = None, *, adapters: Adapters = None) -> Any:
        """Maps `[..., K]` to `[..., N]`, in an array of the kind and device of `x`.

        `x` is float32, float16 or bfloat16, from NumPy or anything with DLPack. If it is on the
        host and the layer on a GPU, it is copied there and the result is copied back. Or it is a
        `QuantizedTensor` on the layer's device, in the form of `input_quantizer`, whose float32
        scales and sums may also come in 16 bits.

        `dtype` is that of the result: by default that of `x`, or float32 if `x` is quantized. With
        int8 activations and no bias, "int32" gives the unscaled sums.

        `adapters` is one `Adapter` for all rows, or a pair `(rows, adapter or None)` for each run
        of rows in turn. The leading axes count as one.
        """
        if self._parallel is None:
            return self._call(x, dtype, adapters)
        with in_step(self._parallel):
            return self._call(x, dtype, adapters)

    def prepare(self, max_rows: int, dtype: object, output_dtype: object = None) -> None:
        """Compiles kernels and reserves scratch for this thread and the current stream.

        After it, calls on up to `max_rows` rows can be captured in a CUDA graph on that stream:
        `torch.cuda.graph(graph, stream=stream)`. The layer must outlive the graph.

        It covers an `x` that is of `dtype` or quantized, and a result of `output_dtype`, by default
        `dtype`. Call it for each pair of types that will be used.
        """
        self._prepare(self._layer, max_rows, dtype, output_dtype)

    def explain(self, rows: int, dtype: object) -> KernelChoice:
        """The kernel that a call on so many rows of `dtype` gets."""
        count, name = _values.integer("rows", rows), _values.dtype_name(dtype)
        return kernel_choice(self._layer.explain(self._context(), count, name))

    def __repr__(self) -> str:
        return (
            f"Linear(in_features={self.in_features}, out_features={self.out_features}, "
            f"scheme={self._scheme.name!r}, device={self.device!r})"
        )

    def _call(self, x: Any, dtype: object, adapters: Adapters) -> Any:
        context = self._context()
        source: _core.Tensor | _core.QuantizedTensor
        if isinstance(x, QuantizedTensor):
            source, like, leading, usual = x._native(), x.codes, x.shape[:-1], "float32"
        else:
            source = _arrays.view(x)
            like, leading, usual = x, tuple(source.shape[:-1]), source.dtype
        name = usual if dtype is None else _values.element_name(dtype)
        shape = [*leading, self.out_features]
        write = functools.partial(
            self._forward, context, adapter_runs(adapters, prod(leading)), source
        )
        try:
            return _arrays.write_like(like, shape, name, context, write)
        except DeviceError:
            _contexts.refuse_if_capturing(self._device)
            raise

    def _context(self) -> _core.Context:
        return _contexts.current(self._device, self._threads)

    def _prepare(
        self,
        target: _core.Linear | _core.Adapter,
        max_rows: int,
        dtype: object,
        output_dtype: object,
    ) -> None:
        rows, name = _values.integer("max_rows", max_rows), _values.dtype_name(dtype)
        output_name = name if output_dtype is None else _values.element_name(output_dtype)
        context = self._context()
        target.prepare(context, rows, name, output_name)
        if not self._device.is_host:
            self._prepared.add(context)

    def _forward(
        self,
        context: _core.Context,
        runs: list[_core.AdapterRun],
        x: _core.Tensor | _core.QuantizedTensor,
        y: _core.Tensor,
    ) -> None:
        if isinstance(x, _core.QuantizedTensor) or self._device.is_host or not x.device.is_host:
            self._layer.forward(context, x, y, runs)
            return
        device_x = context.allocate(x.dtype, x.shape)
        device_y = context.allocate(y.dtype, y.shape)
        context.copy(x, device_x)
        self._layer.forward(context, device_x, device_y, runs)
        context.copy(device_y, y)
