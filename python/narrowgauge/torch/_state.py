"""A layer as plain tensors: its codes and scales, and a header that says what they are.

The header is JSON, in a uint8 tensor. Numbers of 4 bits and floats of 8 are stored as bytes, which
every container carries. Every release must go on reading every version.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge import _arrays, _core
from narrowgauge._errors import CheckpointError, InvalidArgument
from narrowgauge._scheme import Quantization, Scheme
from narrowgauge._weight import QuantizedWeight, unwrap

HEADER = "format"

_VERSION = 1
_PARTS = ("codes", "scales", "zeros", "outer_scales", "groups", "input_multipliers")
_KEPT_TYPES = ("float32", "float16", "bfloat16", "int8", "int32")


def host_copy(name: str, values: Any) -> torch.Tensor | None:
    """Of a vector that a layer is built with."""
    return None if values is None else _to_torch(_arrays.parameter(name, values))


class Writer:
    def __init__(self, kind: str) -> None:
        self.settings: dict[str, Any] = {}
        self._kind = kind
        self._weights: dict[str, Any] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def add_tensor(self, name: str, values: Any) -> None:
        if values is not None:
            self._tensors[name] = host_copy(name, values)

    def add_weight(self, name: str, weight: QuantizedWeight) -> None:
        tensors = unwrap(weight).tensors
        self._weights[name] = {
            "scheme": dataclasses.asdict(weight.scheme),
            "columns": weight.shape[1],
            "input_scale": tensors.input_scale,
            "input_zero_point": tensors.input_zero_point,
        }
        for part in _PARTS:
            if (tensor := getattr(tensors, part)) is not None:
                self._tensors[f"{name}.{part}"] = _to_torch(tensor)

    def finish(self) -> dict[str, torch.Tensor]:
        header = {
            "version": _VERSION,
            "kind": self._kind,
            "settings": self.settings,
            "weights": self._weights,
            # So that a lost optional part, such as the groups, is noticed.
            "tensors": list(self._tensors),
        }
        text = bytearray(json.dumps(header, separators=(",", ":")).encode())
        return {HEADER: torch.frombuffer(text, dtype=torch.uint8).clone(), **self._tensors}


class Reader:
    """Damage that is not named here shows as one of `DAMAGE`."""

    DAMAGE = (LookupError, TypeError, ValueError, AttributeError, RecursionError)

    def __init__(self, kind: str, stored: Mapping[str, torch.Tensor]) -> None:
        header = json.loads(stored[HEADER].cpu().numpy().tobytes())
        if header["version"] != _VERSION:
            raise CheckpointError(
                f"the layer is stored in version {header['version']!r:.80} of the format, and this "
                f"release of narrowgauge reads version {_VERSION}"
            )
        if header["kind"] != kind:
            raise CheckpointError(f"the stored layer is a {header['kind']!s:.80}, not a {kind}")
        if missing := [name for name in header["tensors"] if name not in stored]:
            raise CheckpointError(f"the stored layer lacks {', '.join(missing):.200}")
        self.settings: dict[str, Any] = header["settings"]
        self.tensors = {name: stored[name] for name in header["tensors"]}
        self._weights: dict[str, Any] = header["weights"]

    def has_weight(self, name: str) -> bool:
        return name in self._weights

    def weight(self, name: str) -> QuantizedWeight:
        described = self._weights[name]
        sides = {side: _quantization(fields) for side, fields in described["scheme"].items()}
        try:
            return QuantizedWeight(
                Scheme(**sides),
                columns=described["columns"],
                input_scale=described["input_scale"],
                input_zero_point=described["input_zero_point"],
                **{part: self.tensors.get(f"{name}.{part}") for part in _PARTS},
            )
        except InvalidArgument as error:
            raise CheckpointError(f"{name}: {error}") from None


def _quantization(fields: dict[str, Any] | None) -> Quantization | None:
    return None if fields is None else Quantization(**fields)


def _to_torch(tensor: _core.Tensor) -> torch.Tensor:
    """A copy of a host tensor."""
    data = torch.from_dlpack(tensor.as_bytes().export()).clone()
    return data.view(getattr(torch, tensor.dtype)) if tensor.dtype in _KEPT_TYPES else data
