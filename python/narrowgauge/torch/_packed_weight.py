"""What a parent module finds at `Linear.weight`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from narrowgauge._errors import InvalidArgument


class PackedWeight:
    """A shape, a type and a device, but no values.

    `torch.nn.functional.linear` takes it. Since it overrides torch's functions, the fused paths of
    `torch.nn.TransformerEncoderLayer` and its like stand aside, and call the layer.
    """

    requires_grad = False
    ndim = 2

    def __init__(self, layer: torch.nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._layer = layer
        self.shape = torch.Size((layer.out_features, layer.in_features))
        self.dtype = dtype
        self.device = device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_no_values(f"no attribute {name!r}"))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> torch.Tensor:
        if function is not torch.nn.functional.linear:
            raise InvalidArgument(_no_values(f"no values for {function.__name__}"))
        return _functional_linear(*arguments, **(keywords or {}))


def _functional_linear(input: Any, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    if isinstance(input, PackedWeight) or not isinstance(weight, PackedWeight):
        raise InvalidArgument(_no_values("no values to be an input or a bias"))
    layer = weight._layer
    if bias is layer.bias:
        return layer.forward(input)
    if layer.bias is not None:
        raise InvalidArgument(_no_values("a bias built in, which linear must be given with it"))
    y = layer.forward(input)
    return (y + bias).to(y.dtype)


def _no_values(lack: str) -> str:
    return (
        f"the weight of a narrowgauge.torch.Linear is packed, and has {lack}; use the layer's "
        "quantized_weight(), or leave it in floats with quantize_(skip=...)"
    )
