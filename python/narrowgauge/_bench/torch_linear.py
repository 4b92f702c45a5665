"""The matrix products of torch and of Humming, as peers of `Linear`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from narrowgauge import _core
from narrowgauge._bench import humming_layer, why_absent
from narrowgauge._bench.torch_timing import seconds_per_call

Shape = tuple[int, int]
Operands = tuple[Any, ...]

_FP8_BLOCK = 128
_INT4_GROUP = 128
_INT4_INNER_TILES = 8
_INT4_MAX_ROWS = 256


class Refused(Exception):
    """A peer will not run a problem."""


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    weight: Callable[[int, int], Operands]
    """From N and K."""
    input: Callable[[int, int], Operands]
    """From M and K."""
    multiply: Callable[..., object]
    """Takes the input's operands, then the weight's."""
    max_rows: float = math.inf


class TorchPeers:
    def __init__(self, device: _core.Device, dtype: str, threads: int) -> None:
        self._native_device = device
        self._device = "cpu" if device.is_host else f"cuda:{device.index}"
        self._dtype = getattr(torch, dtype)
        torch.manual_seed(0)
        if device.is_host:
            torch.set_num_threads(threads)
        elif torch.cuda.is_available():
            torch.cuda.set_device(device.index)
        else:
            raise Refused("this build of torch cannot use the GPU")

    def peers(self, schemes: Sequence[str]) -> Iterator[Peer]:
        """The float product, which every scheme has to beat, and the schemes' counterparts."""
        yield Peer("torch F.linear", self._floats, self._floats, torch.nn.functional.linear)
        if self._native_device.is_host:
            return
        if "w4a16" in schemes:
            name = "torch _weight_int4pack_mm"
            yield Peer(name, self._int4, self._floats, _int4_mm, _INT4_MAX_ROWS)
        if "w8a8-fp8-block" in schemes:
            name = "torch _scaled_mm, block scales"
            yield Peer(name, self._fp8_by_block, self._fp8_by_group, self._fp8_mm)
        if "w8a8-int8" in schemes:
            yield Peer("torch _int_mm, no scales", self._int8, self._int8, _int8_mm)
        if "w8a8-fp8" in schemes or "w8a8-fp8-tensor" in schemes:
            for scales, operand in (("tensor", self._fp8_by_tensor), ("row", self._fp8_by_row)):
                yield Peer(f"torch _scaled_mm, {scales} scales", operand, operand, self._fp8_mm)
        yield from (self._humming(name) for name in schemes if name in humming_layer.FORMATS)

    def time(self, peer: Peer, shape: Shape, rows: int) -> float:
        if rows > peer.max_rows:
            raise Refused(f"not timed above {peer.max_rows} rows, which it is not meant for")
        try:
            return self._time(peer, shape, rows)
        except Exception as error:  # whatever stops a peer, the other figures stand
            raise Refused(str(error) or repr(error)) from None

    def _time(self, peer: Peer, shape: Shape, rows: int) -> float:
        weight, x = peer.weight(*shape), peer.input(rows, shape[1])
        weights = self._copies(weight, _bytes(weight))
        inputs = self._copies(x, max(_bytes(x), _bytes(weight)))
        calls = [
            functools.partial(peer.multiply, *x, *weight)
            for x, weight in zip(itertools.cycle(inputs), weights)
        ]
        return seconds_per_call(calls, self._native_device.is_host)

    def _copies(self, operands: Operands, size: int) -> list[Operands]:
        count = _core.cold_copies(size, self._native_device)
        return [tuple(part.clone() for part in operands) for _ in range(count)]

    def _humming(self, scheme: str) -> Peer:
        def weight(rows: int, columns: int) -> Operands:
            if absence := why_absent("humming"):
                raise Refused(absence)
            return (humming_layer.HummingWeight(scheme, (rows, columns), self._dtype),)

        _, input_config = humming_layer.FORMATS[scheme]
        quantized = {"int8": self._int8_by_row, "float8e4m3": self._fp8_by_row}
        x = quantized[input_config["dtype"]] if input_config else self._floats
        return Peer(f"Humming {scheme}", weight, x, _humming_mm)

    def _floats(self, *shape: int) -> Operands:
        return (torch.randn(shape, device=self._device, dtype=self._dtype),)

    def _int8(self, rows: int, columns: int) -> Operands:
        return (torch.randint(-127, 128, (rows, columns), device=self._device, dtype=torch.int8),)

    def _int8_by_row(self, rows: int, columns: int) -> Operands:
        return *self._int8(rows, columns), 1 + torch.rand((rows, 1), device=self._device)

    def _int4(self, rows: int, columns: int) -> Operands:
        codes = self._int8(rows, columns // 2)[0].view(torch.uint8)
        scales_and_zeros = self._floats(columns // _INT4_GROUP, rows, 2)
        return (torch._convert_weight_to_int4pack(codes, _INT4_INNER_TILES), *scales_and_zeros)

    def _fp8_by_row(self, rows: int, columns: int) -> Operands:
        codes = self._floats(rows, columns)[0].to(torch.float8_e4m3fn)
        return codes, 1 + torch.rand((rows, 1), device=self._device)

    def _fp8_by_tensor(self, rows: int, columns: int) -> Operands:
        codes, scales = self._fp8_by_row(rows, columns)
        return codes, scales.mean()

    def _fp8_by_block(self, rows: int, columns: int) -> Operands:
        blocks = (math.ceil(rows / _FP8_BLOCK), math.ceil(columns / _FP8_BLOCK))
        return self._fp8_by_row(rows, columns)[0], 1 + torch.rand(blocks, device=self._device)

    def _fp8_by_group(self, rows: int, columns: int) -> Operands:
        groups = 1 + torch.rand((math.ceil(columns / _FP8_BLOCK), rows), device=self._device)
        return self._fp8_by_row(rows, columns)[0], groups.t()

    def _fp8_mm(self, x: Any, x_scales: Any, weight: Any, weight_scales: Any) -> object:
        return torch._scaled_mm(x, weight.t(), x_scales, weight_scales.t(), out_dtype=self._dtype)


def _int8_mm(x: Any, weight: Any) -> object:
    return torch._int_mm(x, weight.t())


def _int4_mm(x: Any, weight: Any, scales_and_zeros: Any) -> object:
    return torch._weight_int4pack_mm(x, weight, _INT4_GROUP, scales_and_zeros)


def _humming_mm(*operands: Any) -> object:
    *x, weight = operands
    return weight.multiply(*x)


def _bytes(operands: Operands) -> int:
    return sum(operand.nbytes for operand in operands)
