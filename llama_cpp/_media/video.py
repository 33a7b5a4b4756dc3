"""Samples a video's frames with ffmpeg, and puts the times between them that the model expects."""

import json
import math
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from .._call import Call
from .._errors import MediaError
from .._limits import limits
from .._native.media import video_advice
from .._native.projector import Bitmap, Projector, Text
from .bounds import Budget, check_dimensions, deadline, exceeded

_FRAMES_PER_SECOND = 2.0
_SECONDS_BETWEEN_STAMPS = 5
# Containers that hold their own data. Playlists (hls, dash, concat) would make ffmpeg open what they name.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf,gif,apng"
_RAW_PIXELS = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-")


class _Source(NamedTuple):
    width: int
    height: int
    seconds: float  # 0 where the container does not say, as in a browser's recording
    fps: float


def decode_video(
    data: bytes, projector: Projector, budget: Budget, keep: Callable[[Bitmap | Text], None], call: Call
) -> None:
    """Give `keep` the frames and time stamps in order, each as soon as it exists."""
    with tempfile.TemporaryDirectory(prefix="llama-video-") as name:
        folder = Path(name)
        # Not a pipe, because an MP4's index often comes last.
        (folder / "video").write_bytes(data)
        source = _probe(folder, call)
        check_dimensions(source.width, source.height)
        advice = projector.perform(
            video_advice, source.width, source.height, round(source.seconds * source.fps), source.fps
        )
        fps = advice.frames / source.seconds if advice.frames else _FRAMES_PER_SECOND
        if source.seconds * fps > limits.video_frames + 0.5:
            raise exceeded(f"its length, {source.seconds * fps:.0f} sampled frames,", "video_frames")
        width, height = advice.width or source.width, advice.height or source.height
        filters = f"fps={fps}:eof_action=pass,scale={width}:{height}"
        count = 0
        with _run(call, "ffmpeg", folder, "-map", "0:V:0", "-vf", filters, *_RAW_PIXELS) as out:
            while len(pixels := out.read(width * height * 3)) == width * height * 3:
                if count >= limits.video_frames:
                    raise exceeded("the number of its sampled frames", "video_frames")
                budget.spend(len(pixels))
                if stamp := _stamp(count, fps, advice.stamps_pairs):
                    keep(Text(stamp.encode(), False))
                frame = Bitmap.from_rgb(width, height, pixels)
                keep(frame)
                frame.mark_as_video_frame()
                count += 1
    if not count:
        raise MediaError("it has no frames")


def _stamp(index: int, fps: float, stamps_pairs: bool) -> str:
    """The text before a frame, worded as in llama.cpp. None splits a pair, which some projectors merge."""
    if stamps_pairs:
        return "" if index % 2 else f"<{(index + 0.5) / fps:.1f} seconds>"
    if index % round(_SECONDS_BETWEEN_STAMPS * fps):
        return ""
    minutes, seconds = divmod(index / fps, 60)
    return f"{'' if index else 'Video:'}[{minutes:.0f}m{seconds:.2f}s]"


def _probe(folder: Path, call: Call) -> _Source:
    entries = (
        "stream=width,height,avg_frame_rate,sample_aspect_ratio,duration:stream_side_data=rotation:format=duration"
    )
    with _run(call, "ffprobe", folder, "-select_streams", "V:0", "-show_entries", entries, "-of", "json") as out:
        text = out.read()
    report = json.loads(text)
    stream = (report.get("streams") or [{}])[0]
    if not (stream.get("width") and stream.get("height")):
        raise MediaError("it has no video stream, or one whose frames are too large or damaged")
    width = max(1, round(stream["width"] * (_number(stream.get("sample_aspect_ratio")) or 1)))
    height = stream["height"]
    # ffmpeg turns a phone's video upright before our filters see it.
    if any(round(side.get("rotation", 0)) % 180 == 90 for side in stream.get("side_data_list", ())):
        width, height = height, width
    seconds = _number(stream.get("duration")) or _number(report.get("format", {}).get("duration"))
    return _Source(width, height, seconds, _number(stream.get("avg_frame_rate")))


def _number(text: str | None) -> float:
    """ffprobe's "2.5", "30000/1001" or "4:3"; 0 for what it does not know."""
    above, _, below = (text or "0").replace(":", "/").partition("/")
    try:
        value = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        return 0
    return value if 0 < value < math.inf else 0


def _overdue() -> MediaError:
    return exceeded("the time to decode it", "video_decode_seconds")


@contextmanager
def _run(call: Call, program: str, folder: Path, *arguments: str) -> Iterator[IO[bytes]]:
    """The output of `program` on the folder's video. The process has ended when the block has."""
    path = shutil.which(program)
    if path is None:
        raise MediaError(f"video needs {program} on PATH; install ffmpeg, or send frames as images")
    command = [
        *(str(Path(path).absolute()), "-v", "error", "-max_pixels", str(min(int(limits.image_pixels), 2**31 - 1))),
        *("-protocol_whitelist", "file", "-format_whitelist", _CONTAINERS, "-i", "file:video", *arguments),
    ]
    with (
        open(folder / "errors", "w+b") as errors,
        subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as process,
    ):
        try:
            with deadline(call, limits.video_decode_seconds, process.kill, _overdue):
                yield cast(IO[bytes], process.stdout)
                process.wait()
        finally:
            process.kill()
        if process.returncode:
            errors.seek(0)
            reason = errors.readline(300).decode(errors="replace").rpartition("] ")[2].strip()
            raise MediaError(f"it is damaged, or no self-contained video file; {program} says {reason!r}")
