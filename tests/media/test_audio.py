import base64
import struct

import numpy as np
import pytest

from llama_cpp._errors import MediaError, MediaLimitError
from llama_cpp._native.media import audio_samples
from tests.support import models
from tests.support.process import run_python

from .chatting import answer, chat, load, media_ids
from .ffmpeg import ffmpeg, needs_ffmpeg
from .samples import data_uri, encoded, noise, part, tone, user, wav

TONE = wav(tone(1))


@pytest.fixture
def llm():
    with load(models.tiny_audio(), n_ctx=4096) as model:
        yield model


def sound(source):
    return user(part(source, "audio_url"))


def test_every_kind_of_part_gives_the_same_sound(llm, tmp_path):
    (tmp_path / "a.wav").write_bytes(TONE)
    expected = media_ids(llm, sound(TONE))
    for one in (
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(TONE).decode(), "format": "wav"}},
        {"type": "audio", "audio": str(tmp_path / "a.wav")},
        part(data_uri(TONE), "audio_url"),
    ):
        assert media_ids(llm, user(one)) == expected


def test_the_answer_depends_on_the_sound(llm):
    first, other, again = (answer(llm, sound(wav(tone(29, hertz)))) for hertz in (200, 3000, 200))
    assert first == again != other


@needs_ffmpeg
@pytest.mark.parametrize("suffix", ["wav", "mp3", "flac"])
@pytest.mark.in_process
def test_stereo_at_another_rate_keeps_its_pitch_and_length(llm, tmp_path, suffix):
    path = ffmpeg("-i -", tmp_path / f"a.{suffix}", wav(tone(1, rate=44100), 44100, channels=2))
    assert answer(llm, sound(path))
    samples = audio_samples(llm.chat_handler._projectors.current(), path.read_bytes())
    assert len(samples) == pytest.approx(16000, rel=0.1)
    assert np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples) == pytest.approx(440, abs=2)


@needs_ffmpeg
@pytest.mark.parametrize("kind", ["wav", "mp3"])
def test_a_file_written_to_a_pipe_has_no_length_in_its_header(llm, kind):
    assert answer(llm, sound(ffmpeg(f"-i - -f {kind}", "-", TONE)))


@needs_ffmpeg
def test_a_flac_file_needs_its_length(llm):
    with pytest.raises(MediaError, match="does not say how many"):
        chat(llm, sound(ffmpeg("-i - -f flac", "-", TONE)))


def float_wav(value):
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, 16000, 64000, 4, 32)
    body = b"WAVE" + header + b"data" + struct.pack("<I", 64000) + np.full(16000, value, "<f4").tobytes()
    return b"RIFF" + struct.pack("<I", len(body)) + body


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a WAV"),
        (TONE[:20], "not a WAV"),
        (encoded(noise()), "not a WAV"),
        (wav([]), "no samples|not a WAV"),
        (float_wav(np.nan), "not numbers"),
        (float_wav(1e30), "out of range"),
    ],
    ids=["empty", "cut", "picture", "no samples", "nan", "huge"],
)
def test_a_bad_sound_is_named(llm, data, message):
    with pytest.raises(MediaError, match=f"Audio 1 of 1 .*({message})"):
        chat(llm, sound(data))


def test_a_small_file_that_would_decode_to_hours_is_refused(llm):
    with pytest.raises(MediaLimitError, match=r"100000 s.*audio_seconds"):
        chat(llm, sound(wav(np.zeros(100_000), rate=1)))


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_projector_that_does_not_see(llm, kind):
    with pytest.raises(MediaError, match=f"does not take {kind}"):
        chat(llm, user(part(encoded(noise()), f"{kind}_url")))


def test_no_short_or_damaged_sound_ends_the_process():
    models.tiny_audio()
    run_python(
        """
        import random
        import llama_cpp
        from llama_cpp._media.audio import decode_audio
        from llama_cpp._media.bounds import Budget
        from tests.media.chatting import answer, load
        from tests.media.samples import part, tone, user, wav
        from tests.support import models

        llama_cpp.limits.audio_seconds = 5
        with load(models.tiny_audio()) as llm:
            for count in (1, 2, 201):
                assert answer(llm, user(part(wav([0.5] * count), "audio_url")), max_tokens=2)
            chance, refused = random.Random(0), 0
            for _ in range(500):
                data = bytearray(wav(tone(0.05)))
                data[chance.randrange(44)] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
                try:
                    decode_audio(bytes(data), llm.chat_handler._projectors.current(), Budget())
                except llama_cpp.MediaError:
                    refused += 1
            assert 0 < refused < 500
        """
    )
