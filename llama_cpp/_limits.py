"""Bounds on what one request may bring."""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Process-wide. Assign to a field of `llama_cpp.limits` to change it.

    Args:
        image_pixels: The most pixels in a picture or a frame.
        image_aspect_ratio: The most that its long side may be, as a multiple of the short one.
        media_bytes: The largest media file, before it is decoded.
        media_per_request: The most pictures, sounds and videos in a request.
        decoded_bytes_per_request: The most memory that they may take together once decoded.
        fetch_seconds: The longest time for one download.
        audio_seconds: The longest sound.
        video_frames: The most frames that are taken from a video.
        video_decode_seconds: The longest time for one run of ffmpeg or ffprobe.
        grammar_bytes: The longest text of a grammar or schema.
        grammar_depth: The deepest nesting of a grammar's parentheses.
        grammar_steps: The most work that a grammar may take for one token.
        schema_depth: The deepest nesting of a JSON schema.
        schema_nodes: The most parts that a schema may expand to.
        served_logprobs: The most alternatives for a token that a client may ask the server for.
        prompt_characters_per_cell: A prompt with more characters than this times `n_ctx` is refused before it is
            tokenized.
        encoder_cache_bytes: Memory for encoded media. Beyond it the oldest are dropped.
        swap_bytes: Memory for the state of paused requests. One that does not fit is evaluated again when it resumes.
        checkpoint_bytes: Memory for the points that a recurrent or sliding-window sequence can go back to.
        sleep_bytes: Memory for what a sleeping model has evaluated. What does not fit is evaluated again.
    """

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
    sleep_bytes: int = 2**30


limits = Limits()
