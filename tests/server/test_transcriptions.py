"""/v1/audio/transcriptions. The model's weights are random, so the chat route says what it should answer."""

import base64
import io
import wave
from pathlib import Path

import numpy as np
import pytest
from openai.types.audio import Transcription

from tests.server import adder
from tests.server.conftest import KEY, answered, client_of, error_of, greedy_chat
from tests.server.test_models import png
from tests.support import models
from tests.support.server import QUIET, serving
from tests.support.tiny_projectors import TEXT_WIDTH

ROUTE = "/v1/audio/transcriptions"


def tone(seconds=0.5):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes((np.sin(np.arange(16_000 * seconds) * 0.1) * 20_000).astype("<i2").tobytes())
    return file.getvalue()


@pytest.fixture(scope="module")
def ears():
    model, mmproj = models.tiny_audio()
    with serving(model=model, mmproj_path=mmproj, key=KEY, n_ctx=1024, max_body_bytes=200_000, **QUIET) as server:
        yield server


def upload(server, content, **fields):
    return server.http.post(ROUTE, files={"file": ("sound.wav", content)}, data=fields)


@pytest.mark.parametrize(
    ("options", "question"),
    [({}, "Transcribe audio to text"), ({"prompt": "Écris.", "language": "fr"}, "Écris. (language: fr)")],
)
def test_the_official_client_gets_what_a_chat_would_answer(ears, options, question):
    sound = {"type": "input_audio", "input_audio": {"data": base64.b64encode(tone()).decode(), "format": "wav"}}
    expected = greedy_chat(ears, [{"role": "user", "content": [{"type": "text", "text": question}, sound]}])
    generated = ears.metric("generated_tokens_total")
    with client_of(ears) as client:
        raw = client.audio.transcriptions.with_raw_response.create(
            model="whisper-1", file=("a.wav", tone()), extra_body={"max_tokens": 16}, **options
        )
    reply = Transcription.model_validate_json(raw.content, strict=True)
    assert (reply.text, reply.usage.input_tokens) == expected
    assert ears.metric("generated_tokens_total") == generated + 16


def test_plain_text_and_forms_as_browsers_and_requests_fill_them(ears):
    expected = answered(upload(ears, tone(), max_tokens="8"))["text"]
    with client_of(ears) as client:
        options = {"model": "any", "response_format": "text", "extra_body": {"max_tokens": 8}}
        assert client.audio.transcriptions.create(file=tone(), **options) == expected
    for fields in ({"stream": "False"}, dict.fromkeys(("model", "temperature", "response_format", "stream"), "")):
        assert answered(upload(ears, tone(), max_tokens="8", **fields))["text"] == expected


def test_the_language_that_qwen_names_is_no_part_of_the_text(tmp_path):
    said = ["\n", "language English", "<asr_text>", "Hello there.", "<|im_end|>"]
    model = adder.write(tmp_path / "asr.gguf", said, TEXT_WIDTH)
    template = Path(models.template("Qwen3-ASR")).read_text(encoding="utf-8")
    with serving(model=model, mmproj_path=models.tiny_audio().mmproj, chat_template=template, **QUIET) as server:
        assert answered(upload(server, tone()))["text"] == "Hello there."


def test_a_transcript_that_the_context_cuts_is_an_error(ears):
    error = error_of(upload(ears, tone()))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "file")


def test_bad_uploads_are_refused(ears, server):
    for content in (b"", b"no sound", tone()[:30], png("red")):
        assert error_of(upload(ears, content))["code"] == "invalid_media"
    for field, value in {"response_format": "srt", "stream": "true", "temperature": "nan", "max_tokens": "0"}.items():
        assert error_of(upload(ears, tone(), **{field: value}))["param"] == field
    for files in ({"other": ("a", b"a")}, {"file": (None, "sound.wav")}):
        assert error_of(ears.http.post(ROUTE, files=files))["param"] == "file"
    error_of(ears.http.post(ROUTE, files=[("file", ("a.wav", tone()))] * 2))
    error_of(ears.post(ROUTE, file="sound.wav"))
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        for content in (b"", b"junk", b"--b\r\n\r\n", b"--b\r\nno header\r\n\r\n--b--"):
            error_of(ears.http.post(ROUTE, content=content, headers={"content-type": kind}))
    error_of(upload(ears, tone(10)), 413)
    error_of(ears.http.post(ROUTE, files={"file": tone()}, headers={"authorization": ""}), 401)
    assert error_of(upload(server, tone()))["code"] == "model_not_supported"
    assert "Traceback" not in ears.log
