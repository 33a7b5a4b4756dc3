"""Random weights in each type that our kernels multiply."""

from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# Where a block has its F16 scales. Any bytes are valid for the rest.
SCALES_AT = {"Q4_0": [0], "Q5_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_XS": [0]}
HALVES = ("F16", "BF16")
KINDS = (*SCALES_AT, *HALVES)


class Weights(NamedTuple):
    kind: str
    stored: np.ndarray  # bytes, [..., row, byte]

    def values(self):
        return quants.dequantize(self.stored, GGMLQuantizationType[self.kind]).astype(float)


def random_weights(rng, kind, *shape, byte=None, scale=0.02):
    if kind in HALVES:
        values = rng.standard_normal(shape, np.float32) * np.float32(scale)
        return Weights(kind, quants.quantize(values, GGMLQuantizationType[kind]).view(np.uint8))
    length, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // length, size), dtype=np.uint8)
    if byte is not None:
        blocks[:] = byte
    for at in SCALES_AT[kind]:
        blocks[..., at : at + 2] = rng.uniform(-scale, scale, (*blocks.shape[:-1], 1)).astype(np.float16).view(np.uint8)
    return Weights(kind, blocks.reshape(*shape[:-1], -1))
