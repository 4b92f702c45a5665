"""A mixture of experts as a plain loop, and random ones."""

import dataclasses

import numpy as np
import torch

import narrowgauge
import rounding
from narrowgauge import QuantizedWeight
from narrowgauge.moe import Experts, LowRank, Router, Routing
from oracles import as_float64, normal

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def sigmoid(x):
    return torch.from_numpy(np.asarray(x)).sigmoid().numpy()


def scores(x, router):
    logits = as_float64(x) @ as_float64(router.weight).T
    logits = torch.from_numpy(logits if router.bias is None else logits + as_float64(router.bias))
    return (logits.sigmoid() if router.routing.score == "sigmoid" else logits.softmax(-1)).numpy()


def choose(x, router):
    """For routers without a selection bias: the ids, and whether each token's choice is clear."""
    routing, ranked = router.routing, np.log(scores(x, router))
    by_group = ranked.reshape(len(x), routing.groups, -1)
    kept, groups_are_clear = _best(by_group.max(axis=-1), routing.kept_groups)
    is_kept = (np.arange(routing.groups)[:, None] == kept[:, None, :]).any(axis=-1)
    ranked = np.where(is_kept[..., None], by_group, -1e30).reshape(ranked.shape)
    ids, experts_are_clear = _best(ranked, routing.top_k)
    return ids, groups_are_clear & experts_are_clear


def _best(values, count):
    order = np.argsort(-values, axis=-1, kind="stable")
    leading = np.take_along_axis(values, order[:, : count + 1], axis=-1)
    return order[:, :count], (-np.diff(leading) > 1e-3).all(axis=-1)


def weigh(x, router, ids):
    weights = np.take_along_axis(scores(x, router), ids, axis=-1)
    if router.routing.renormalize:
        weights /= weights.sum(axis=-1, keepdims=True)
    return weights * router.routing.factor


def entering(x, weight):
    """What a product makes of its input. A scale for the tensor is computed for each token."""
    parts, kind = weight.parts(), weight.scheme.activations
    x = x.astype(np.float32) * parts.get("input_multipliers", np.float32(1))
    if kind is None:
        return x
    element, scale = np.dtype(kind.element).type, parts.get("input_scale")
    if kind.outer_block:
        return rounding.nvfp4(x, scale)
    if kind.zero_points != "none":
        return _with_zero_points(x, scale, parts.get("input_zero_point"))
    if scale is not None:
        return rounding.static(x, element, np.float32(scale))
    if kind.scale_type == "float8_e8m0fnu":
        return rounding.mx(x, element)
    if columns := kind.block[1]:
        return rounding.static(x, element, rounding.amax(x, columns) / 448)
    return rounding.per_token(x, element)


def _with_zero_points(x, scale, zero):
    if scale is None:
        least = x.min(axis=-1, keepdims=True)
        scale = (x.max(axis=-1, keepdims=True) - least) / 255
        zero = np.rint(-128 - least / scale)
    return (rounding.cast(np.rint(x / np.float32(scale)) + zero, np.int8) - zero) * scale


def product(x, experts, name, index, lora):
    weight, bias = getattr(experts, name)[index], getattr(experts, f"{name}_bias")
    if isinstance(weight, QuantizedWeight):
        y = as_float64(entering(x, weight)) @ as_float64(weight.dequantize()).T
    else:
        y = as_float64(x.astype(np.float32) @ weight.astype(np.float32, copy=False).T)
    if part := lora.get(name):
        y += part.scale * x @ as_float64(part.a[index]).T @ as_float64(part.b[index]).T
    return y if bias is None else y + as_float64(bias[index])


def activate(experts, gate, up):
    if clamp := experts.clamped_gate:
        gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit)
        return (up + 1) * gate * sigmoid(clamp.alpha * gate)
    function = ACTIVATIONS[experts.activation or ("gelu" if gate is None else "silu")]
    activated = function(torch.from_numpy(up if gate is None else gate)).numpy()
    return activated if gate is None else activated * up


def expert(x, experts, index, lora=None):
    """`lora` maps the name of a product to its `LowRank`."""
    x, lora = as_float64(x), lora or {}
    gate = None if experts.gate is None else product(x, experts, "gate", index, lora)
    inner = activate(experts, gate, product(x, experts, "up", index, lora))
    return product(inner, experts, "down", index, lora)


def combine(x, routes, count, run):
    """The weighted sum of `run(tokens, expert)`, for a matrix `x`."""
    ids, weights = routes
    y = np.zeros(x.shape)
    for index in np.unique(ids[(ids >= 0) & (ids < count)]):
        tokens, slots = np.nonzero(ids == index)
        np.add.at(y, tokens, weights[tokens, slots, None] * as_float64(run(x[tokens], index)))
    return y


def mixture(x, experts, routes, lora=None):
    return combine(x, routes, len(experts.up), lambda rows, e: expert(rows, experts, e, lora))


def random_experts(count, hidden, inner, *, gated=True, seed=10, dtype="float32", **options):
    """With biases. They keep their input's magnitude."""

    def weights(rows, columns, offset):
        return (normal(count, rows, columns, seed=seed + offset) / columns**0.5).astype(dtype)

    def biases(rows, offset):
        return normal(count, rows, seed=seed + offset) / 2

    return Experts(
        gate=weights(inner, hidden, 0) if gated else None,
        up=weights(inner, hidden, 1),
        down=weights(hidden, inner, 2),
        gate_bias=biases(inner, 3) if gated else None,
        up_bias=biases(inner, 4),
        down_bias=biases(hidden, 5),
        **options,
    )


def random_router(count, hidden, top_k, dtype="float32"):
    weight = (normal(count, hidden, seed=20) / hidden**0.5).astype(dtype)
    return Router(weight, Routing.named("renormalize", top_k))


def random_lora(shape, rank, *, seed, dtype="float32", scale=1.0):
    """For weights of this shape. It changes a product by about its own magnitude."""
    *experts, rows, columns = shape
    a = normal(*experts, rank, columns, seed=100 + seed) / columns**0.5
    b = normal(*experts, rows, rank, seed=200 + seed) / max(rank, 1) ** 0.5
    return LowRank(a.astype(dtype), b.astype(dtype), scale=scale)


def with_weights(experts, change):
    """Replaces each weight by `change(weight, name, expert)`."""
    stacks = {name: getattr(experts, name) for name in ("gate", "up", "down")}
    changed = {
        name: [change(weight, name, index) for index, weight in enumerate(stack)]
        for name, stack in stacks.items()
        if stack is not None
    }
    return dataclasses.replace(experts, **changed)


def quantized(experts, scheme, **options):
    return with_weights(experts, lambda weight, *_: narrowgauge.quantize(weight, scheme, **options))


def with_parts(weight, **parts):
    return QuantizedWeight(weight.scheme, **{**weight.parts(), **parts})


def tolerance(device, dtype="float32", scheme="none"):
    """On the relative error against `mixture`.

    A value that is off by e takes a neighbouring code, a step s away, with a chance of e / s. That
    leaves an error of about sqrt(e s), or in a small sample that of a single code.
    """
    scheme = narrowgauge.Scheme.named(scheme) if isinstance(scheme, str) else scheme
    error = {"float32": 2**-18, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
    if scheme.activations is None:
        return 2 * error
    if device == "cuda":
        # It may round weights to bfloat16, and its FP8 sums keep fewer bits than float32 has.
        error = max(error, 2**-8)
    step = {"int8": 2**-5, "float8_e4m3fn": 2**-3, "float4_e2m1fn": 2**-1}
    step = step[scheme.activations.element]
    return 2 * error + max(2 * (error * step) ** 0.5, step / 32)
