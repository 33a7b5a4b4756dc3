"""Writers of tiny projectors with random weights, for the models of `tiny_text`."""

import numpy as np

from tests.support.tiny_text import WIDTH as TEXT_WIDTH
from tests.support.tiny_text import RandomFile

WIDTH = 32
FEED_FORWARD = 64
IMAGE_SIZE = 64
PATCH = 8
PATCHES = (IMAGE_SIZE // PATCH) ** 2
MERGED_WIDTH = 4 * WIDTH  # a token stands for 2 x 2 patches


def begin(path, seed, projector_type, modality):
    """The one transformer block that every encoder here has."""
    file = RandomFile(path, "clip", seed)
    writer = file.writer
    writer.add_string("clip.projector_type", projector_type)
    writer.add_bool(f"clip.has_{modality}_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_uint32(f"clip.{modality}.embedding_length", WIDTH)
    writer.add_uint32(f"clip.{modality}.feed_forward_length", FEED_FORWARD)
    writer.add_uint32(f"clip.{modality}.block_count", 1)
    writer.add_uint32(f"clip.{modality}.projection_dim", TEXT_WIDTH)
    writer.add_uint32(f"clip.{modality}.attention.head_count", 1)
    writer.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-5)
    block = f"{modality[0]}.blk.0"
    for name in ["attn_q", "attn_k", "attn_v", "attn_out"]:
        file.linear(f"{block}.{name}", WIDTH, WIDTH)
    file.linear(f"{block}.ffn_up", FEED_FORWARD, WIDTH)
    file.linear(f"{block}.ffn_down", WIDTH, FEED_FORWARD)
    for name in ["ln1", "ln2"]:
        file.norm(f"{block}.{name}", WIDTH)
    for name in ["attn_q", "attn_v", "ln1", "ln2"]:
        file.normal(f"{block}.{name}.bias", WIDTH, scale=0.1)
    return file


def begin_vision(path, seed, projector_type, patch_tensors=("v.patch_embd.weight",)):
    file = begin(path, seed, projector_type, "vision")
    file.normal("v.blk.0.attn_k.bias", WIDTH, scale=0.1)
    file.writer.add_vision_image_size(IMAGE_SIZE)
    file.writer.add_vision_patch_size(PATCH)
    file.writer.add_vision_image_mean([0.5] * 3)
    file.writer.add_vision_image_std([0.5] * 3)
    for name in patch_tensors:
        file.normal(name, WIDTH, 3, PATCH, PATCH, scale=0.15)
    return file


def begin_siglip(path, seed, projector_type):
    file = begin_vision(path, seed, projector_type)
    file.writer.add_vision_projector_scale_factor(2)
    file.normal("v.position_embd.weight", PATCHES, WIDTH)
    return file


def write_tiled(path, seed):
    file = begin_siglip(path, seed, "idefics3")
    file.writer.add_vision_preproc_image_size(IMAGE_SIZE)
    file.linear("mm.model.fc", TEXT_WIDTH, MERGED_WIDTH)
    file.save()


def write_non_causal(path, seed):
    file = begin_siglip(path, seed, "gemma3")
    file.norm("mm.soft_emb_norm", WIDTH)
    file.normal("mm.input_projection.weight", WIDTH, TEXT_WIDTH, scale=WIDTH**-0.5)
    file.save()


def write_variable_non_causal(path, seed, n_positions=2048):
    file = begin_vision(path, seed, "gemma4uv", patch_tensors=())
    file.writer.add_vision_projector_scale_factor(1)
    file.linear("v.patch_embd", WIDTH, 3 * PATCH**2)
    file.normal("v.patch_embd.bias", WIDTH, scale=0.1)
    file.normal("v.position_embd.weight", 2, n_positions, WIDTH)
    for number, width in [(1, 3 * PATCH**2), (2, WIDTH), (3, WIDTH)]:
        file.norm(f"v.patch_norm.{number}", width)
        file.add(f"v.patch_norm.{number}.bias", np.zeros(width))
    file.linear("mm.input_projection", TEXT_WIDTH, WIDTH)
    file.save()


def write_mrope(path, seed):
    file = begin_vision(path, seed, "qwen2vl_merger", ["v.patch_embd.weight", "v.patch_embd.weight.1"])
    token_pixels = (2 * PATCH) ** 2
    file.writer.add_uint32("clip.vision.image_min_pixels", 4 * token_pixels)
    file.writer.add_uint32("clip.vision.image_max_pixels", 64 * token_pixels)
    for name, rows in [("mm.0", MERGED_WIDTH), ("mm.2", TEXT_WIDTH)]:
        file.linear(name, rows, MERGED_WIDTH)
        file.normal(f"{name}.bias", rows, scale=0.1)
    file.save()


def write_audio(path, seed):
    mel_bins, frames, stacked = 80, 1500, 100
    file = begin(path, seed, "ultravox", "audio")
    file.writer.add_audio_num_mel_bins(mel_bins)
    file.writer.add_audio_stack_factor(stacked)
    for name, channels in [("a.conv1d.1", mel_bins), ("a.conv1d.2", WIDTH)]:
        file.normal(f"{name}.weight", WIDTH, channels, 3, scale=channels**-0.5, dtype=np.float16)
        file.normal(f"{name}.bias", WIDTH, 1, scale=0.1)
    file.normal("a.position_embd.weight", frames, WIDTH)
    file.norm("mm.a.norm_pre", stacked * WIDTH)
    file.linear("mm.a.mlp.1", 2 * FEED_FORWARD, stacked * WIDTH)
    file.norm("mm.a.norm_mid", FEED_FORWARD)
    file.linear("mm.a.mlp.2", TEXT_WIDTH, FEED_FORWARD)
    file.save()
