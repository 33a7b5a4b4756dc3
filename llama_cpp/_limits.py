"""Bounds on what one request may bring."""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Process-wide. Assign to a field of `llama_cpp.limits` to change it."""

    image_pixels: int = 128_000_000
    image_aspect_ratio: float = 200.0
    media_bytes: int = 256 * 2**20
    media_per_request: int = 256
    decoded_bytes_per_request: int = 4 * 2**30
    fetch_seconds: float = 60.0
    audio_seconds: float = 3600.0
    video_frames: int = 1024
    video_decode_seconds: float = 300.0

    grammar_bytes: int = 4 * 2**20
    grammar_depth: int = 10_000
    grammar_steps: int = 20_000_000
    schema_depth: int = 100
    schema_nodes: int = 100_000

    served_logprobs: int = 1000

    prompt_characters_per_cell: int = 128
    encoder_cache_bytes: int = 256 * 2**20
    swap_bytes: int = 2**30
    checkpoint_bytes: int = 2**30


limits = Limits()
