"""The kernels of `humming-kernels`, as a peer of `Linear` on a GPU."""

from typing import Any

import torch

_INT4 = {"dtype": "int4", "group_size": 128}

# For each scheme, the configs of the weight and of the input.
FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "w4a16": (_INT4, {}),
    "w8a16": ({"dtype": "int8"}, {}),
    "w8a8-int8": ({"dtype": "int8"}, {"dtype": "int8"}),
    "w8a8-fp8": ({"dtype": "float8e4m3"}, {"dtype": "float8e4m3"}),
    "w4a8-int8": (_INT4, {"dtype": "int8"}),
    "w4a8-fp8": (_INT4, {"dtype": "float8e4m3"}),
}


class HummingWeight:
    """A layer of random weights. It is counted and cloned as the other peers' tensors are."""

    def __init__(self, scheme: str, shape: tuple[int, int], dtype: torch.dtype) -> None:
        from humming.layer import HummingLayer

        self._arguments = scheme, shape, dtype
        # The layer adds keys to its configs.
        weight_config, input_config = map(dict, FORMATS[scheme])
        self._layer = HummingLayer(*shape, weight_config, input_config, torch_dtype=dtype).cuda()
        self._layer.load_from_unquantized(torch.randn(shape, dtype=dtype, device="cuda"))
        self._layer.transform()

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._layer.parameters())

    def clone(self) -> "HummingWeight":
        return HummingWeight(*self._arguments)

    def multiply(self, x: Any, token_scales: Any = None) -> object:
        return self._layer(x, input_scale=token_scales)
