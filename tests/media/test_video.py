import re
import tempfile

import numpy as np
import psutil
import pytest

from llama_cpp import mtmd_cpp
from llama_cpp._errors import MediaError, MediaLimitError
from tests.support import models

from .chatting import answer, chat, load, media_ids, prompt_text
from .ffmpeg import ffmpeg, needs_ffmpeg
from .samples import noise, part, tone, user, wav

pytestmark = needs_ffmpeg


def film(path, seeds, options="-c:v ffv1", size=(64, 48), fps=2):
    """One frame for each seed; lossless unless `options` say otherwise."""
    frames = np.stack([noise(seed, size) for seed in seeds]).tobytes()
    return ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {fps} -i - {options}", path, frames)


def video(source):
    return user(part(source, "video_url"))


@pytest.fixture
def llm(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with load(models.tiny_mrope()) as model:
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        yield model
    assert not list(scratch.iterdir())
    assert not [child for child in psutil.Process().children() if child.name().startswith("ff")]


def test_frames_are_merged_in_pairs_with_the_time_between(llm, tmp_path):
    path = film(tmp_path / "a.mkv", range(12))
    text = prompt_text(llm, video(path))
    assert text.count("□") == 6
    assert [piece.count("□") for piece in text.split("[0m5.00s]")] == [5, 1]
    assert "Video:[0m0.00s]" in text


@pytest.mark.in_process
def test_a_projector_may_choose_frames_size_and_time_stamps(llm, tmp_path, monkeypatch):
    # No test model is of such a family, so mtmd's answer for Qwen3-VL is stood in for.
    advice = mtmd_cpp.mtmd_video_config(mtmd_cpp.MTMD_VIDEO_TEMPLATE_QWEN3VL, 2.0, 4, 32, 32)
    monkeypatch.setattr(mtmd_cpp, "mtmd_get_video_config", lambda *_: advice)
    messages = video(film(tmp_path / "a.mkv", range(10), fps=10))
    assert re.findall(r"<([\d.]+) seconds>", prompt_text(llm, messages)) == ["0.1", "0.6"]
    assert len(media_ids(llm, messages)) == 2 * 4


def test_a_changed_second_frame_is_seen(llm, tmp_path):
    one, other = (video(film(tmp_path / f"{seed}.mkv", [0, seed])) for seed in (1, 2))
    assert media_ids(llm, one) != media_ids(llm, other)
    with load(models.tiny_mrope()) as fresh:
        assert answer(llm, one) != answer(llm, other) == answer(fresh, other)


def test_a_projector_that_merges_nothing_gets_two_frames_a_second(tmp_path):
    with load() as llm:
        per_frame = len(media_ids(llm, user(part(noise(size=(64, 48))))))
        assert len(media_ids(llm, video(film(tmp_path / "a.mkv", range(30), fps=10)))) == 6 * per_frame


@pytest.mark.parametrize("suffix", ["mp4", "webm", "avi", "ts", "gif"])
def test_containers(llm, tmp_path, suffix):
    assert prompt_text(llm, video(film(tmp_path / f"a.{suffix}", range(25), "", fps=25))).count("□") == 1


def test_a_clip_shorter_than_the_sampling_step(llm, tmp_path):
    assert prompt_text(llm, video(film(tmp_path / "a.mkv", [0], fps=30))).count("□") == 1


def test_a_phone_video_is_turned_upright(llm, tmp_path):
    stored = bytearray(film(tmp_path / "a.mov", [0, 0], "-c:v png").read_bytes())
    matrix = stored.index(b"tkhd") + 44
    stored[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -(1 << 16), 0], ">i4").tobytes()
    upright = film(tmp_path / "b.mov", [0, 0], "-vf transpose=clock -c:v png")
    assert media_ids(llm, video(bytes(stored))) == media_ids(llm, video(upright))


def test_a_playlist_opens_no_file_and_no_url(llm, tmp_path, server):
    other = film(tmp_path / "other.ts", range(25), "", fps=25)
    server.files["other.ts"] = other.read_bytes()
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    for target in (other, f"{server.url}/file/other.ts"):
        for text in (playlist.format(target), f"ffconcat version 1.0\nfile '{target}'\n"):
            with pytest.raises(MediaError, match="no self-contained video"):
                chat(llm, video(text.encode()))
    assert server.requests == []


def test_what_is_no_video(llm, tmp_path):
    only_sound = ffmpeg("-i -", tmp_path / "a.mka", wav(tone(1)))
    for source in (b"", b"nonsense", only_sound, film(tmp_path / "a.mp4", range(4), "").read_bytes()[:300]):
        with pytest.raises(MediaError, match="Video 1 of 1"):
            chat(llm, video(source))


@pytest.mark.parametrize("announced", [True, False])
@pytest.mark.parametrize(
    ("name", "value"), [("video_frames", 3), ("decoded_bytes_per_request", 20_000), ("video_decode_seconds", 0)]
)
def test_limits(llm, tmp_path, limits, announced, name, value):
    source = film(tmp_path / "a.mkv" if announced else "-", range(40), "-c:v ffv1 -f matroska")
    setattr(limits, name, value)
    with pytest.raises(MediaLimitError, match=name):
        chat(llm, video(source))


def test_without_ffmpeg(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MediaError, match="install ffmpeg"):
        chat(llm, video(b"video"))
