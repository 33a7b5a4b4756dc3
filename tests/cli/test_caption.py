import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from PIL import Image

from llama_cpp.cli._caption import _framed
from tests.cli.command import COMMAND, HOSTILE, QUICK, answer, is_inert, question, run, started
from tests.media.samples import heic
from tests.support import models
from tests.support.ctrl_c import ENDED_BY_CTRL_C, press_ctrl_c

NAMES = ["below/blue.webp", "green.JPG", "red.png"]


def words(folder, *more):
    model, mmproj = models.tiny_vision()
    return ["caption", model, str(folder), "--mmproj", mmproj, "--prompt", "What?", *QUICK, *map(str, more)]


def captions(text):
    records = [json.loads(line) for line in text.splitlines()]
    by_file = {record["file"]: record["caption"] for record in records}
    assert len(by_file) == len(records)
    return by_file


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_each_picture_gets_its_own_caption_and_a_broken_one_is_passed_over(folder):
    for name in ("broken.png", "notes.txt", "._red.png"):
        (folder / name).write_text("no picture")
    warned_of = b"Exif\0\0II*\0\x08\0\0\0\x05\0cut"
    Image.new("RGB", (48, 48), "red").save(folder / "red.png", exif=warned_of)
    result = run(*words(folder, "-o", "-"), status=1, cwd=folder)
    expected = {name: answer(*models.tiny_vision(), question("What?", folder / name))["content"] for name in NAMES}
    assert len(set(expected.values())) == len(NAMES)
    assert captions(result.stdout) == {name: text.strip() for name, text in expected.items()}
    complaint, summary = result.stderr.splitlines()
    assert complaint.startswith("llama-cpp: broken.png: ")
    assert "1 of 4" in summary


def test_a_phones_pictures_are_found(tmp_path):
    names = ["IMG_0001.HEIC", "b.heif", "c.HIF"]
    for name in names:
        (tmp_path / name).write_bytes(heic(Image.new("RGB", (64, 64), "red")))
    assert sorted(captions(run(*words(tmp_path)).stdout)) == names


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
def test_file_names_stay_text_and_are_recognised_again(folder, tmp_path):
    odd = [f'{HOSTILE}\n{{"file": "red.png"}}.png', os.fsdecode(b"caf\xe9.png"), "日本\u2028.png"]
    for name in odd:
        shutil.copy(folder / "red.png", folder / name)
    (folder / f"{HOSTILE}\nbroken.png").write_text("no picture")
    output = tmp_path / "captions.jsonl"
    for _ in range(2):
        result = run(*words(folder, "-o", output), status=1)
        assert is_inert(output.read_text() + result.stderr)
        assert len(result.stderr.splitlines()) == 2
        assert sorted(captions(output.read_text())) == sorted(NAMES + odd)


@pytest.mark.parametrize("ending", ["", '\n{"fi', '\n{"file": "green.JPG", "caption": "A gre'])
def test_a_second_run_keeps_whole_lines_and_repairs_the_last(folder, tmp_path, ending):
    output = tmp_path / "captions.jsonl"
    output.write_text('{"file": "red.png", "caption": "kept"}' + ending)
    run(*words(folder, "-o", output))
    found = captions(output.read_text())
    assert sorted(found) == NAMES
    assert found["red.png"] == "kept"


@pytest.mark.parametrize("content", ["my thesis", '{"other": 1}\n'])
def test_a_file_of_something_else_is_left_alone(folder, tmp_path, content):
    output = tmp_path / "precious"
    output.write_text(content)
    assert "Line 1" in run(*words(folder, "-o", output), status=1).stderr
    assert output.read_text() == content


def test_an_interrupted_run_writes_only_whole_captions_and_resumes(folder, tmp_path):
    copies = tmp_path / "copies"
    copies.mkdir()
    for number in range(60):
        shutil.copy(folder / "red.png", copies / f"{number}.png")
    output = tmp_path / "captions.jsonl"
    arguments = words(copies, "-o", output, "--max-tokens", 100)
    with started(*arguments) as child:
        while child.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        press_ctrl_c(child)
        assert child.wait() == ENDED_BY_CTRL_C
    assert 0 < len(captions(output.read_text())) < 60
    run(*arguments)
    found = captions(output.read_text())
    assert len(found) == 60
    assert min(map(len, found.values())) >= 90  # each token is a character or more, and spaces are trimmed


def sidecars(folder):
    """All files but the pictures, so that a temporary one shows too."""
    others = [path for path in folder.rglob("*") if path.is_file() and path.relative_to(folder).as_posix() not in NAMES]
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in others}


def test_sidecars_are_written_where_none_is_and_replaced_only_on_request(folder):
    said = [answer(*models.tiny_vision(), question("What?", folder / name))["content"] for name in NAMES]
    blue, green, red = (" ".join(text.split()) for text in said)
    (folder / "red.txt").write_text("by hand")
    assert run(*words(folder, "--sidecar", "--prefix", "ohwx,", "--suffix", ", 写真")).stdout == ""
    assert sidecars(folder) == {
        "below/blue.txt": f"ohwx, {blue}, 写真",
        "green.txt": f"ohwx, {green}, 写真",
        "red.txt": "by hand",
    }
    run(*words(folder, "--sidecar", "--overwrite", "--prefix", "one\r\nline\x1b", "--suffix", "sks"))
    expected = {"below/blue.txt": blue, "green.txt": green, "red.txt": red}
    assert sidecars(folder) == {name: f"one line\\x1b {text} sks" for name, text in expected.items()}


def test_sidecars_that_were_cut_off_are_named(folder):
    lines = run(*words(folder, "--sidecar", "--max-tokens", 5)).stderr.splitlines()
    assert sorted(line.split(": ")[1] for line in lines if "--max-tokens" in line) == NAMES
    assert len(sidecars(folder)) == len(NAMES)


def test_a_suffix_with_punctuation_replaces_the_full_stop():
    assert _framed("ohwx ", "A dog.", ", sketch") == "ohwx A dog, sketch"
    assert _framed("", "A dog.", " sketch") == _framed("", "A dog.", "sketch") == "A dog. sketch"


def test_two_pictures_cannot_share_a_sidecar(folder):
    for name in ("red.jpg", "red.v2.png", "below/red.png"):
        shutil.copy(folder / "red.png", folder / name)
    (complaint,) = run(*words(folder, "--sidecar"), status=1).stderr.splitlines()
    assert "red.jpg and red.png would share red.txt" in complaint
    assert not list(folder.rglob("*.txt"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_sidecar_that_cannot_be_written_whole_leaves_the_old_one(folder):
    import resource

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    (folder / "red.txt").write_text("by hand")
    arguments = words(folder, "--sidecar", "--overwrite", "--prefix", "x" * 5000)
    assert "3 of 3" in run(*arguments, status=1, preexec_fn=fill_the_disk).stderr
    assert sidecars(folder) == {"red.txt": "by hand"}


@pytest.mark.parametrize("options", [["--overwrite"], ["--sidecar", "-o", "-"]])
def test_options_that_contradict_each_other_are_refused(folder, options):
    assert "--sidecar" in run(*words(folder, *options), status=2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress(folder):
    import fcntl
    import struct
    import termios

    screen, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    try:
        result = subprocess.run(
            [*COMMAND, *words(folder)], stdout=subprocess.PIPE, stderr=device, text=True, check=True
        )
        assert b"3/3" in os.read(screen, 65536)
    finally:
        os.close(screen)
        os.close(device)
    assert sorted(captions(result.stdout)) == NAMES
