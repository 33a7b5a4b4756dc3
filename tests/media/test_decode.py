"""The pool, the limits of a whole request and its errors, through `create_chat_completion`."""

import threading

import pytest
from PIL import UnidentifiedImageError

from llama_cpp import ClosedError, MediaError, MediaFetchError, MediaLimitError
from llama_cpp._call import Call, MediaAccess
from tests.support import models
from tests.support.process import run_python

from .chatting import answer, chat, load, media_ids, prompt_ids
from .samples import PNG_SIGNATURE, data_uri, encoded, noise, part, user

pytestmark = pytest.mark.timeout(50)


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name == "llama-media"]


def test_every_kind_of_source_and_part_gives_the_same_prompt(server, tmp_path):
    data = server.files["a"] = encoded(noise())
    path = tmp_path / "photo.jpg"
    path.write_bytes(data)
    parts = [part(s) for s in (data_uri(data), path, str(path), path.as_uri(), f"{server.url}/file/a", data, noise())]
    parts += [{"type": "image_url", "image_url": str(path)}, {"type": "image", "image": noise(), "video": None}]
    parts += [{"image": {"data": data_uri(data).partition(",")[2], "format": "png"}}]
    with load() as llm:
        assert len({tuple(prompt_ids(llm, user(one, "hi"))) for one in parts}) == 1
        assert media_ids(llm, user(parts[0])) != media_ids(llm, user(part(noise(1))))


def test_a_format_that_mtmd_does_not_know_logs_no_error(caplog, capfd):
    with load() as llm:
        assert answer(llm, user(part(encoded(noise(), "WEBP"))))
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def test_images_are_fetched_at_once_and_keep_their_order(server):
    images = [noise(seed, (side, side)) for seed, side in enumerate((900, 8, 300, 30))]
    server.files.update({str(index): encoded(image) for index, image in enumerate(images)})
    server.barrier = threading.Barrier(4)
    with load() as llm:
        together = media_ids(llm, user(*(part(f"{server.url}/together/{index}") for index in range(4))))
        assert not pool_threads()
        assert together == [cell for image in images for cell in media_ids(llm, user(part(image)))]


def test_the_first_bad_image_is_named(tmp_path):
    slow_to_fail = tmp_path / "cut.png"
    slow_to_fail.write_bytes(encoded(noise(size=(1500, 1500)))[:-5000])
    with load() as llm, pytest.raises(UnidentifiedImageError, match=r"Image 2 of 3 \('.*cut.png'\): .*truncated"):
        chat(llm, user(part(noise()), part(slow_to_fail), part(PNG_SIGNATURE)))


def test_a_failure_ends_the_downloads_after_it(server, limits):
    limits.fetch_seconds = 1000
    server.barrier = threading.Barrier(2)
    with load() as llm, pytest.raises(UnidentifiedImageError, match="Image 1 of 3"):
        chat(llm, user(*(part(f"{server.url}/{path}") for path in ("together/a", "silent", "together/a"))))
    assert not pool_threads()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("ending", ["abort", "close"])
def test_another_thread_ends_a_stalled_request(server, limits, count, ending):
    limits.fetch_seconds = 1000
    with load() as llm:
        other = threading.Thread(target=lambda: server.reached.wait(20) and getattr(llm, ending)())
        other.start()
        messages = user(*[part(f"{server.url}/silent")] * count)
        if ending == "abort":
            assert chat(llm, messages)["choices"][0]["finish_reason"] == "abort"
        else:
            with pytest.raises(ClosedError):
                chat(llm, messages)
        other.join()
    assert not pool_threads()


def test_the_policy_reaches_the_pool(server, tmp_path):
    (tmp_path / "secret.png").write_bytes(encoded(noise()))
    with load() as llm:
        for source in (tmp_path / "secret.png", f"{server.url}/file/a"):
            with pytest.raises(MediaFetchError, match=r"Image 2 of 2 .* (not allowed|no public)") as caught:
                chat(llm, user(part(noise()), part(source)), _call=Call(MediaAccess()))
            assert "secret" not in str(caught.value)
    assert server.requests == []


@pytest.mark.parametrize(("name", "enough"), [("media_per_request", 3), ("decoded_bytes_per_request", 3 * 64 * 64 * 3)])
def test_limits_of_the_whole_request(limits, name, enough):
    messages = user(*[part(noise())] * 3)
    with load() as llm:
        setattr(limits, name, enough - 1)
        with pytest.raises(MediaLimitError, match=name):
            chat(llm, messages)
        setattr(limits, name, enough)
        assert answer(llm, messages)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"type": "image_url"}, "needs its source"),
        ({"type": "image_url", "image_url": {}}, 'needs a "url"'),
        (part(7), "not int"),
        ({"image": "a", "audio": "b"}, "both image and audio"),
        (part(b"sound", "audio_url"), "does not take audio"),
    ],
)
def test_a_malformed_part(bad, message):
    with load() as llm, pytest.raises(MediaError, match=message):
        chat(llm, user(bad))


@pytest.mark.parametrize("model", ["tiny_vision", "tiny_mrope", "tiny_non_causal"])
def test_no_shape_of_picture_ends_the_process(model):
    getattr(models, model)()
    run_python(
        """
        import sys
        import llama_cpp
        from tests.media.chatting import answer, load
        from tests.media.samples import noise, part, user
        from tests.support import models

        llama_cpp.limits.image_aspect_ratio = float("inf")
        with load(getattr(models, sys.argv[1])()) as llm:
            for size in [(1, 1), (2, 3), (1, 200), (200, 1), (20000, 100), (1, 20000), (20000, 1), (100000, 1)]:
                try:
                    assert answer(llm, user(part(noise(size=size))))
                except llama_cpp.LlamaError:
                    assert max(size) > 64 * min(size)  # the short side of a tiny model's tile would vanish
        """,
        model,
    )
