import shutil
import subprocess

import pytest

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH")


def ffmpeg(arguments, output, stdin=b""):
    """Write `output` and return it. "-" is a pipe, in which ffmpeg cannot go back to note the length."""
    command = ["ffmpeg", "-v", "error", *arguments.split(), str(output)]
    result = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True)
    return result.stdout if output == "-" else output
