"""Turns a safetensors checkpoint into GGUF files with llama.cpp's converter, in a child process."""

import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from .._errors import ModelLoadError
from .._library import library_folder

WORKER = Path(__file__).with_name("worker.py")
_PROGRESS = re.compile(r"Writing: +(\d+)%")


def require_converter() -> None:
    missing = [name for name in ("torch", "transformers", "sentencepiece") if find_spec(name) is None]
    if missing:
        raise ImportError(
            f"Converting safetensors to GGUF requires {', '.join(missing)}. Install this package's `convert` extra, "
            "or choose a repository that has GGUF files."
        )


def run_converter(source: Path, target: Path, name: str, *, model_type: str, projector_type: str) -> None:
    """Write model.gguf, and mmproj.gguf if there is a projector, into `target`, which goes if this process dies."""
    arguments = [library_folder() / "converter", source.absolute(), target.absolute(), name, model_type, projector_type]
    with subprocess.Popen(
        [sys.executable, str(WORKER), *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"},
        start_new_session=True,  # It must outlive a signal to our process group, in order to clean up.
    ) as child:
        try:
            last_lines = _follow(child.stdout or (), name)
            status = child.wait()
        except BaseException:
            child.kill()
            child.wait()
            raise
    if status != 0:
        raise ModelLoadError(
            f"llama.cpp's converter failed on {name} with exit status {status}. "
            f"Look for a GGUF repository of this model. The converter's last words:\n{last_lines}"
        )


def _follow(output: Iterable[str], name: str) -> str:
    """Show the converter's progress as one of the Hub client's bars, and return the end of its log."""
    from huggingface_hub.utils.tqdm import tqdm

    log: deque[str] = deque(maxlen=8)
    with tqdm(desc=f"Converting {name}", total=100, bar_format="{l_bar}{bar}| {elapsed}") as bar:
        for line in output:
            if progress := _PROGRESS.match(line):
                bar.update(int(progress[1]) - bar.n)
            elif line.strip():
                log.append(line)
    return "".join(log).rstrip()
