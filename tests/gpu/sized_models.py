"""A language model and its projector with random weights: large for a GPU, or small for an emulator."""

import math
from typing import NamedTuple

import numpy as np

from tests.support import models


class Shape(NamedTuple):
    width: int
    n_layers: int
    n_vocab: int
    vision_width: int
    n_vision_layers: int
    image_size: int


# The large one has about the shapes of Llama 3.2 1B and of SmolVLM's encoder.
SHAPES = {"large": Shape(2048, 16, 128256, 768, 12, 512), "small": Shape(256, 2, 1024, 128, 2, 128)}
HEAD_WIDTH, PATCH, MERGED = 64, 16, 4


def pair(size):
    def write(folder):
        write_model(folder / "model.gguf", SHAPES[size])
        write_projector(folder / "mmproj.gguf", SHAPES[size])

    folder = models._cached(f"random-{size}", ("tests/gpu/sized_models.py", *models.TINY_WRITERS), write)
    return models.Pair(str(folder / "model.gguf"), str(folder / "mmproj.gguf"))


def write_model(path, shape):
    """Q8_0. It says ASCII, and never ends by itself."""
    from gguf import GGMLQuantizationType, LlamaFileType, TokenType

    from tests.support.tiny_text import PARTS_TEMPLATE, RandomFile, add_vocabulary
    from tests.support.weights import random_weights

    def linear(name, n_rows, n_columns=shape.width, silent=slice(0)):
        # The stored numbers are spread evenly over a byte, and their blocks' scales over plus and minus this one.
        stored = random_weights(file.random, "Q8_0", n_rows, n_columns, scale=1 / (43 * math.sqrt(n_columns))).stored
        stored[silent] = 0
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=GGMLQuantizationType.Q8_0)

    file = RandomFile(path, "llama", 0)
    writer, width = file.writer, shape.width
    writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(4 * width)
    writer.add_head_count(width // HEAD_WIDTH)
    writer.add_head_count_kv(width // HEAD_WIDTH // 4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(PARTS_TEMPLATE)
    is_spoken = add_vocabulary(writer)
    # What a token costs beside the GPU's work grows with the vocabulary.
    words = [f"w{number}" for number in range(len(is_spoken), shape.n_vocab)]
    writer.kv_data[0]["tokenizer.ggml.tokens"].value += words
    writer.kv_data[0]["tokenizer.ggml.token_type"].value += [TokenType.NORMAL] * len(words)

    linear("token_embd", shape.n_vocab)
    linear("output", shape.n_vocab, silent=np.flatnonzero(~is_spoken))
    file.norm("output_norm", width)
    for block in (f"blk.{layer}" for layer in range(shape.n_layers)):
        file.norm(f"{block}.attn_norm", width)
        file.norm(f"{block}.ffn_norm", width)
        for name, n_rows in [("attn_q", width), ("attn_k", width // 4), ("attn_v", width // 4), ("attn_output", width)]:
            linear(f"{block}.{name}", n_rows)
        linear(f"{block}.ffn_gate", 4 * width)
        linear(f"{block}.ffn_up", 4 * width)
        linear(f"{block}.ffn_down", width, 4 * width)
    file.save()


def write_projector(path, shape):
    """F16. A picture is two tiles."""
    from tests.support.tiny_text import RandomFile

    def linear(name, n_rows, n_columns):
        file.normal(f"{name}.weight", n_rows, n_columns, scale=n_columns**-0.5, dtype=np.float16)

    file = RandomFile(path, "clip", 0)
    writer, width = file.writer, shape.vision_width
    writer.add_clip_projector_type("idefics3")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_use_gelu(True)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(4 * width)
    writer.add_vision_block_count(shape.n_vision_layers)
    writer.add_vision_projection_dim(shape.width)
    writer.add_vision_head_count(width // HEAD_WIDTH)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_size(shape.image_size)
    writer.add_vision_preproc_image_size(shape.image_size)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_projector_scale_factor(MERGED)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)

    file.normal("v.patch_embd.weight", width, 3, PATCH, PATCH, scale=0.05)
    file.normal("v.position_embd.weight", (shape.image_size // PATCH) ** 2, width)
    linear("mm.model.fc", shape.width, MERGED**2 * width)
    for block in (f"v.blk.{layer}" for layer in range(shape.n_vision_layers)):
        for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
            linear(f"{block}.{name}", width, width)
        linear(f"{block}.ffn_up", 4 * width, width)
        linear(f"{block}.ffn_down", width, 4 * width)
        for name in ("ln1", "ln2"):
            file.norm(f"{block}.{name}", width)
        for name in ("attn_q", "attn_k", "attn_v", "ln1", "ln2"):
            file.normal(f"{block}.{name}.bias", width, scale=0.1)
    file.save()
