"""The formats' arithmetic in plain NumPy, with ml_dtypes' casts."""

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E2M1, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu


def largest(element):
    return np.float32(127 if element is np.int8 else ml_dtypes.finfo(element).max)


def cast(x, element):
    """To nearest even, saturating; as float32."""
    if element is np.int8:
        return np.rint(np.clip(x, -128, 127)).astype(np.float32)
    return np.clip(x, -largest(element), largest(element)).astype(element).astype(np.float32)


def spread(scales, rows, columns, shape):
    """From a value for each block to one for each element."""
    return scales.repeat(rows, axis=0).repeat(columns, axis=1)[: shape[0], : shape[1]]


def amax(x, size=None):
    """For each element, the largest magnitude in its row, or in its block of `size`."""
    size = size or x.shape[-1]
    blocks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], size), axis=-1)
    return blocks.repeat(size, axis=-1)[..., : x.shape[-1]]


def static(x, element, scale):
    return cast(x / scale, element) * scale


def per_token(x, element):
    reach = amax(x)
    return cast(x * (largest(element) / reach), element) * (reach / largest(element))


def mx(x, element):
    exponent = np.ceil(np.log2(amax(x, 32).astype(np.float64) / largest(element)))
    return static(x, element, np.exp2(exponent).astype(np.float32))


def nvfp4(x, outer=None):
    outer = amax(x) / 2688 if outer is None else np.float32(outer)
    return static(x, E2M1, cast(amax(x, 16) / (6 * outer), E4M3) * outer)


# What each scheme's activations become, if it quantizes them.
ACTIVATIONS = {
    "w8a8-int8": lambda x: per_token(x, np.int8),
    "w8a8-fp8": lambda x: per_token(x, E4M3),
    "w8a8-fp8-tensor": lambda x: static(x, E4M3, np.abs(x).max() / 448),
    "w8a8-fp8-block": lambda x: static(x, E4M3, amax(x, 128) / 448),
    "w4a8-int8": lambda x: per_token(x, np.int8),
    "w4a8-fp8": lambda x: per_token(x, E4M3),
    "mxfp8": lambda x: mx(x, E4M3),
    "mxfp4": lambda x: mx(x, E2M1),
    "nvfp4": nvfp4,
}
