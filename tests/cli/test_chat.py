import contextlib
import os
import re
import shlex
import signal
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.cli.command import QUICK, answer, is_inert, question, run, started
from tests.support import models
from tests.support.ctrl_c import ENDED_BY_CTRL_C, press_ctrl_c
from tests.support.hub import Hub

# A tiny model never ends a reply by itself.
ENDLESS = ["--n-threads", "1", "--n-ctx", "65536"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


def test_a_prompt_after_pictures_is_answered(folder):
    model, mmproj = models.tiny_vision()
    name = "rød 赤.png" if sys.platform == "win32" else "data:red.png"
    (folder / "red.png").rename(folder / name)
    pictures = ["--image", name, "--image", "green.JPG"]
    result = run("chat", model, "--mmproj", mmproj, *pictures, "--system", "Be brief.", "Which?", *QUICK, cwd=folder)
    system = {"role": "system", "content": "Be brief."}
    expected = answer(model, mmproj, system, question("Which?", folder / name, folder / "green.JPG"))
    assert (result.stdout, result.stderr) == (expected["content"] + "\n", "")


def test_piped_lines_are_one_conversation_and_a_dash_is_one_prompt():
    first = answer(models.tiny(), None, question("one"))
    second = answer(models.tiny(), None, question("one"), first, question("two"))
    lines = run("chat", models.tiny(), *QUICK, input="one\n\ntwo\n").stdout.splitlines()
    assert lines == [first["content"], second["content"]]
    whole = answer(models.tiny(), None, question("one\ntwo"))
    assert run("chat", models.tiny(), "-", *QUICK, input="one\ntwo").stdout == whole["content"] + "\n"


def test_pipes_carry_utf_8():
    """On Windows, Python would read and write them in the system's code page."""
    expected = answer(models.tiny(), None, question("é 日本"))["content"]
    assert run("chat", models.tiny(), "-", *QUICK, input="é 日本").stdout == expected + "\n"
    assert "é 日本.gguf" in run("chat", "é 日本.gguf", "hi", status=1).stderr


def test_a_reply_that_the_context_cut_short_says_so():
    assert "--n-ctx" in run("chat", models.tiny(), "hi", "--n-threads", 1, "--n-ctx", 256).stderr


def test_a_repository_brings_its_model_and_projector(folder, tmp_path):
    model, mmproj = models.tiny_vision()
    hub = Hub()
    files = {"a-Q8.gguf": Path(model).read_bytes(), "a-Q4.gguf": b"", "mmproj.gguf": Path(mmproj).read_bytes()}
    hub.publish("owner/tiny", files)
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    env |= {"no_proxy": "127.0.0.1"}
    words = ["chat", "owner/tiny", "--mmproj", "mmproj*", "--image", folder / "red.png", "What?", *QUICK]
    try:
        ambiguous = run(*words, env=env, status=1)
        chosen = run(*words, "--filename", "*Q8*", env=env)
    finally:
        hub.stop()
    (line,) = ambiguous.stderr.splitlines()
    assert "a-Q4.gguf" in line
    assert line.endswith("Choose one with --filename.")
    assert chosen.stdout == answer(model, mmproj, question("What?", folder / "red.png"))["content"] + "\n"


def test_control_characters_in_a_reply_are_spelled_out(tmp_path):
    model = tmp_path / "escapes.gguf"
    model.write_bytes(Path(models.tiny()).read_bytes())
    reader = gguf.GGUFReader(model, "r+")
    output = next(tensor.data for tensor in reader.tensors if tensor.name == "output.weight")
    # Token n is the byte n. Of two opposite rows, one always has the largest logit.
    row = np.array(output[ord("a")])
    output[:], output[0x1B], output[0x0D] = 0, row, -row
    reader.data.flush()
    assert set(answer(str(model), None, question("hi"))["content"]) <= {"\x1b", "\r"}

    printed = run("chat", model, "hi", *QUICK).stdout
    assert is_inert(printed)
    assert printed.count("\\x1b") + printed.count("\\r") == 12


@pytest.mark.parametrize("ending", ["interrupt", "reader leaves"])
def test_a_reply_streams_and_ends_quietly(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started("chat", models.tiny(), "hi", *ENDLESS, **pipes) as child:
        assert child.stdout.read(1)
        if ending == "interrupt":
            press_ctrl_c(child)
            child.stdout.read()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", ENDED_BY_CTRL_C if ending == "interrupt" else 141)


class Terminal:
    def __init__(self, screen, child):
        self.screen, self.child = screen, child
        self.read_until("\n> ")

    def read_until(self, ending):
        shown = b"\n"
        while not shown.endswith(ending.encode()):
            shown += os.read(self.screen, 1)
        return shown.decode()

    def type(self, line):
        """The lines between the echo and the next prompt."""
        os.write(self.screen, line.encode() + b"\n")
        self.written = self.read_until("\n> ")
        return [overwritten(line) for line in self.written.split("\n")[2:-1]]


def overwritten(line):
    """What stays on the screen of a line with carriage returns."""
    shown = ""
    for part in line.split("\r"):
        shown = part + shown[len(part) :]
    return shown.rstrip()


@contextlib.contextmanager
def on_terminal(*words, **options):
    import fcntl
    import termios

    screen, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    with open(screen, "rb"), started(*words, env=os.environ | {"TERM": "dumb"}, **streams, **options) as child:
        os.close(device)
        yield Terminal(screen, child)


@posix
def test_a_conversation_on_a_terminal_outlives_a_bad_turn(folder):
    model, mmproj = models.tiny_vision()
    first = answer(model, mmproj, question("one"))
    second = answer(model, mmproj, question("one"), first, question("two", folder / "red.png"))
    with on_terminal("chat", model, "--mmproj", mmproj, *QUICK) as terminal:
        assert terminal.type("one") == [first["content"]]
        terminal.type("/image missing.png")
        (complaint,) = terminal.type("lost")
        assert "missing.png" in complaint
        for no_command in ("/help", "/image"):
            assert "Ctrl-D" in terminal.type(no_command)[0]
        terminal.type(f"/image {folder / 'red.png'}")
        assert terminal.type("two") == [second["content"]]
        assert len(set(re.findall(r"\rReading .*?\| (\d+)/\d+ tokens", terminal.written))) > 3
        terminal.type("/clear")
        assert terminal.type("one") == [first["content"]]
        os.write(terminal.screen, b"\x04")
        assert terminal.child.wait() == 0


@posix
def test_a_picture_may_be_dropped_on_the_terminal(folder):
    model, mmproj = models.tiny_vision()
    picture = (folder / "red.png").rename(folder / "it's red.png")
    expected = answer(model, mmproj, question("one", picture))["content"]
    with on_terminal("chat", model, "--mmproj", mmproj, *QUICK, cwd=folder) as terminal:
        for spelling in ("it's red.png", shlex.quote("it's red.png"), r"it\'s\ red.png "):
            terminal.type(f"/image {spelling}")
            assert terminal.type("one") == [expected]
            terminal.type("/clear")


@posix
def test_ctrl_c_on_a_terminal_stops_only_the_reply():
    with on_terminal("chat", models.tiny(), *ENDLESS) as terminal:
        for _ in range(2):
            os.write(terminal.screen, b"hi\n")
            terminal.read_until("hi\r\n")
            assert os.read(terminal.screen, 1)
            terminal.child.send_signal(signal.SIGINT)
            assert "Traceback" not in terminal.read_until("\n> ")


def test_a_conversation_goes_on_past_the_context():
    result = run("chat", models.tiny(), *QUICK, input=f"{'a long question ' * 10}\n" * 12)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 12)
    assert 1 <= result.stderr.count("forgotten") <= 6
