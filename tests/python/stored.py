"""Quantized modules as producers lay them out, for tests that need values of their own choosing.

That the layouts are the producers' is for the tests in producers/ to show.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from narrowgauge import _core

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": False}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def compressed_config(weights, inputs=None, **settings):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **settings}


def modelopt_config(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


@dataclasses.dataclass
class Module:
    """Its tensors, by what follows its name, and the float32 `[N, K]` that they stand for."""

    tensors: dict
    values: np.ndarray


@dataclasses.dataclass
class Integers:
    """Unsigned codes `[N, K]`, with zeros and scales `[N, groups]` and each input's group."""

    bits: int
    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    groups: np.ndarray

    @classmethod
    def random(cls, n, k, bits=4, group_size=32, *, symmetric=False, act_order=False, seed=0):
        random = np.random.default_rng([seed, n, k])
        groups = np.arange(k) // group_size
        shape = n, groups[-1] + 1
        middle = 2 ** (bits - 1)
        return cls(
            bits,
            codes=random.integers(0, 2**bits, (n, k)),
            zeros=np.full(shape, middle) if symmetric else random.integers(1, 2**bits, shape),
            scales=(random.uniform(0.5, 1.5, shape) / middle / k**0.5).astype(np.float16),
            groups=random.permutation(groups) if act_order else groups,
        )

    @property
    def values(self):
        steps = (self.codes - self.zeros[:, self.groups]).astype(np.float32)
        return steps * self.scales[:, self.groups].astype(np.float32)


def words(fields, bits):
    """Each row as one stream of bits, lowest first, in int32 words."""
    stream = ((fields[..., None] >> np.arange(bits)) & 1).reshape(len(fields), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)]).astype(np.uint8)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


def nibbles(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def gptq(weight, version=1):
    zeros = weight.zeros - 1 if version == 1 else weight.zeros
    tensors = {
        ".qweight": words(weight.codes, weight.bits).T,
        ".qzeros": words(zeros.T, weight.bits),
        ".scales": weight.scales.T,
        ".g_idx": weight.groups.astype(np.int32),
    }
    return Module(tensors, weight.values)


def awq(weight):
    def along_n(fields):
        return words(fields.T.reshape(-1, 8)[:, AWQ_ORDER].reshape(fields.T.shape), 4)

    tensors = {
        ".qweight": along_n(weight.codes),
        ".qzeros": along_n(weight.zeros),
        ".scales": weight.scales.T,
    }
    return Module(tensors, weight.values)


def compressed(weight):
    tensors = {
        ".weight_packed": words(weight.codes, weight.bits),
        ".weight_shape": np.array(weight.codes.shape),
        ".weight_scale": weight.scales,
        ".weight_zero_point": words(weight.zeros.T, weight.bits).T,
    }
    return Module(tensors, weight.values)


def modelopt_int4(weight):
    """Of a symmetric weight."""
    tensors = {
        ".weight": nibbles((weight.codes.T - 8) & 15).T,
        ".weight_scale": weight.scales.astype(np.float32),
    }
    return Module(tensors, weight.values)


def fp8(n, k, block=None, name=".weight_scale", seed=0):
    """Without a block, it has one scale. Scales are exact in every float type."""
    random = np.random.default_rng([seed, n, k])
    rows, columns = block or (n, k)
    codes = torch.from_numpy(random.normal(0, 8, (n, k))).to(torch.float8_e4m3fn)
    scales = random.integers(8, 16, (-(-n // rows), -(-k // columns))).astype(np.float32) / 1024
    spread = scales.repeat(rows, 0).repeat(columns, 1)[:n, :k]
    return Module({".weight": codes, name: scales}, codes.float().numpy() * spread)


def fp4_codes(n, k):
    codes = np.random.default_rng([n, k]).integers(0, 16, (n, k))
    return nibbles(codes), E2M1[codes]


def qserve(n, k, group_size=None):
    """W4A8, by the permutations of axes with which QServe packs it."""
    weight = Integers.random(n, k, group_size=group_size or k)
    tiles = weight.codes.reshape(n // 32, 2, 2, 8, k // 32, 2, 4, 4).transpose(
        0, 4, 3, 6, 5, 2, 7, 1
    )
    first = weight.scales[:, 0]
    tensors = {".qweight": nibbles(tiles).reshape(n, -1).view(np.int8), ".s1_scales": first}
    if group_size is None:
        tensors[".s1_szeros"] = products = (weight.zeros[:, 0] * first).astype(np.float16)
        values = weight.codes * first[:, None].astype(np.float64) - products[:, None]
        return Module(tensors, values.astype(np.float32))

    def shuffled(table):
        return table.T.reshape(-1, n // 32, 4, 8).swapaxes(2, 3).reshape(-1, n).astype(np.int8)

    weight.scales = np.random.default_rng(0).integers(1, 9, weight.zeros.shape)
    tensors[".s2_scales"] = shuffled(weight.scales)
    tensors[".s2_zeros"] = shuffled(-weight.zeros * weight.scales)
    return Module(tensors, weight.values * first[:, None])


def write(folder, quantization, modules, config=None, plain=None):
    """`plain` are more tensors, by their whole names."""
    tensors = dict(plain or {})
    for name, module in modules.items():
        tensors.pop(f"{name}.weight", None)
        tensors |= {name + suffix: tensor for suffix, tensor in module.tensors.items()}
    as_torch = {
        name: torch.as_tensor(tensor).clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(as_torch, folder / "model.safetensors")
    config = {**(config or {"model_type": "other"}), "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tensors_in(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def dequantized(folder):
    """The plain tensors, and the warnings."""
    with tempfile.TemporaryDirectory() as output:
        warnings = _core.write_plain_checkpoint(folder, Path(output), _core.PlainOptions())
        return {name: each.numpy() for name, each in tensors_in(Path(output)).items()}, warnings


def is_projection(name):
    return name.endswith(("_proj", ".c_attn", ".c_fc"))


def write_twins(source, folder, quantization, make, wanted=is_projection):
    """A float model with `make(name, n, k)` for its wanted modules, and one with their values.

    Where `make` returns None, the module stays as it is.
    """
    config = json.loads((source / "config.json").read_text())
    plain = tensors_in(source)
    modules, values = {}, {}
    for key, tensor in plain.items():
        name = key.removesuffix(".weight")
        transposed = ".c_" in name
        if wanted(name) and (module := make(name, *tensor.shape[:: -1 if transposed else 1])):
            modules[name] = module
            values[key] = module.values.T if transposed else module.values
    return (
        write(folder / "quantized", quantization, modules, config, plain),
        write(folder / "twin", None, {}, config, plain | values),
    )
