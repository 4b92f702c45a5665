"""`torch.ops.narrowgauge.quantize` and `torch.ops.narrowgauge.norm`.

Quantized activations are a list: the codes, the scales, and the outer scales if there are any.
"""

import functools

import torch

from narrowgauge import _contexts, ops
from narrowgauge._activations import QuantizedTensor, Quantizer
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Scheme
from narrowgauge.torch import _library, _workspaces


@functools.cache
def _quantizer(scheme: str) -> Quantizer:
    activations = Scheme.named(scheme).activations
    if activations is None:
        raise InvalidArgument(f"the scheme {scheme} leaves activations unquantized")
    return Quantizer(activations)


def _listed(y: QuantizedTensor) -> list[torch.Tensor]:
    return [part for part in (y.codes, y.scales, y.outer_scales) if part is not None]


def _check(operation: str, x: torch.Tensor) -> None:
    _library.check_float(f"{operation}: x", x)
    if x.dim() == 0:
        raise InvalidArgument(f"{operation}: x must have an axis, but is a scalar")


def _quantize(x: torch.Tensor, scheme: str) -> list[torch.Tensor]:
    _check("quantize", x)
    with _workspaces.on(x.device).current() as context, _contexts.using(context):
        return _listed(ops.quantize(x, _quantizer(scheme)))


def _fake_quantize(x: torch.Tensor, scheme: str) -> list[torch.Tensor]:
    _check("quantize", x)
    # The leading axes may be symbols, so the library is asked about one row.
    row = _listed(_quantizer(scheme)._allocate(x, [1, int(x.shape[-1])]))
    return [
        part.new_empty((*x.shape[:-1], part.shape[-1])) if part.dim() == 2 else part for part in row
    ]


def _norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    kind: str = "rms",
    epsilon: float = 1e-5,
    scheme: str | None = None,
) -> list[torch.Tensor]:
    _check("norm", x)
    to = None if scheme is None else _quantizer(scheme)
    with _workspaces.on(x.device).current() as context, _contexts.using(context):
        result = ops.norm(x, weight, bias, kind=kind, epsilon=epsilon, residual=residual, to=to)
    y, *total = (result,) if residual is None else result
    return [y, *total] if to is None else [*_listed(y), *total]


def _fake_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    scheme: str | None = None,
    **_options: object,
) -> list[torch.Tensor]:
    _check("norm", x)
    y = [x.new_empty(x.shape)] if scheme is None else _fake_quantize(x, scheme)
    return y if residual is None else [*y, x.new_empty(x.shape)]


_library.define("quantize(Tensor x, str scheme) -> Tensor[]", _quantize, _fake_quantize)
_library.define(
    "norm(Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? residual=None, *, "
    "str kind='rms', float epsilon=1e-5, str? scheme=None) -> Tensor[]",
    _norm,
    _fake_norm,
)
