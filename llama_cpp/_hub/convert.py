"""Turns a safetensors checkpoint into GGUF files with llama.cpp's converter and quantizer, in child processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from .. import llama_cpp as raw
from .._call import Call
from .._errors import InvalidArgumentError, ModelLoadError
from .._files import once_released
from .._library import library_folder
from .._native.process import start_backend
from .._pool import map_in_order
from .._python import FINISHED, child_command, child_options, is_frozen
from .repository import Repository

_Tool = Literal["converter", "quantizer"]
_SECONDS_FOR_A_SCAN = 60
# The converter's percentage, or the quantizer's count of tensors.
_PROGRESS = re.compile(r"Writing: +(?P<percent>\d+)%|\[ *(?P<tensor>\d+)/ *(?P<tensors>\d+)\]")
# Smaller types need an importance matrix, which only a run over sample text gives.
QUANTIZATIONS = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
# Data at the top and in sentence-transformers' numbered folders: no code, no pickles, no second copy of the weights.
_CHECKPOINT_FILE = re.compile(
    r"README\.md|(\d+_\w+/)?(?!consolidated|adapter_)[^/]+\.(safetensors|json|txt|model|jinja|tiktoken)"
)


def checkpoint_files(files: Iterable[str]) -> list[str]:
    """What the converter needs of a repository: nothing, unless that is a transformers checkpoint."""
    needed = [name for name in files if _CHECKPOINT_FILE.fullmatch(name)]
    has_weights = any(name.endswith(".safetensors") and "/" not in name for name in needed)
    return needed if has_weights and "config.json" in needed else []


def checked_quantization(name: object) -> str:
    if not isinstance(name, str) or name.upper() not in QUANTIZATIONS:
        raise InvalidArgumentError(f"quantize must be one of {', '.join(QUANTIZATIONS)}, not {name!r:.80}.")
    return name.upper()


def converted(repository: Repository, quantize: str | None) -> tuple[str, str | None, dict[str, Any]]:
    """The model, projector and constructor options of a checkpoint. Each commit is converted once for each type."""
    from filelock import FileLock

    folder = repository.conversions / (f"{repository.commit}-{quantize}" if quantize else repository.commit)
    model, mmproj, options = folder / "model.gguf", folder / "mmproj.gguf", folder / "options.json"
    if not (model.is_file() and options.is_file()):
        _require_converter()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):
            if not (model.is_file() and options.is_file()):
                _convert(repository, folder, quantize)
    return str(model), str(mmproj) if mmproj.is_file() else None, json.loads(options.read_text())


def _require_converter() -> None:
    missing = [name for name in ("torch", "transformers", "sentencepiece") if find_spec(name) is None]
    if missing:
        remedy = "Freeze the program with them" if is_frozen() else "Install this package's `convert` extra"
        raise ImportError(
            f"Converting safetensors to GGUF requires {', '.join(missing)}. {remedy}, "
            "or choose a repository that has GGUF files."
        )
    _command("converter")  # fails now, and not after the download


def _convert(repository: Repository, folder: Path, quantize: str | None) -> None:
    """Make `folder`, whole or not at all. The caller holds the lock, so any other draft is a dead run's."""
    for stale in [folder, *folder.parent.glob(".draft-*")]:
        shutil.rmtree(stale, ignore_errors=True)
    names = checkpoint_files(repository.files)
    # Only a snapshot in the cache is sure to hold no file of another model.
    source = Path(repository.fetch(names, into_cache=True)[names.index("config.json")]).parent
    draft = folder.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        run_converter(source, draft, repository.id, model_type="auto", projector_type=fastest_projector_type())
        if quantize:
            run_quantizer(draft, repository.id, quantize)
        (draft / "options.json").write_text(json.dumps(_implied_options(source)))
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        once_released(lambda: draft.rename(folder), _SECONDS_FOR_A_SCAN)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def fastest_projector_type() -> str:
    """Asks ggml, not the CPU: the kernels must have been compiled in as well."""
    start_backend()
    return "bf16" if b"AVX512_BF16 = 1" in (raw.llama_print_system_info() or b"") else "f16"


def _implied_options(source: Path) -> dict[str, Any]:
    architectures = json.loads((source / "config.json").read_bytes()).get("architectures") or ()
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        return {"embedding": True, "pooling_type": raw.LLAMA_POOLING_TYPE_RANK}
    modules = source / "modules.json"
    if modules.is_file() and any(module["type"].endswith("Pooling") for module in json.loads(modules.read_bytes())):
        return {"embedding": True}
    return {}


def run_converter(source: Path, target: Path, name: str, *, model_type: str, projector_type: str) -> None:
    """Write model.gguf, and mmproj.gguf if there is a projector, into `target`, which goes if this process dies."""
    target.mkdir(exist_ok=True)
    arguments = [library_folder() / "converter", source.absolute(), name, model_type, projector_type]
    _run_worker("converter", f"Converting {name}", name, target, *arguments)


def run_quantizer(folder: Path, name: str, quantization: str) -> None:
    """Replace the model.gguf in `folder`, which goes if this process dies."""
    _run_worker("quantizer", f"Quantizing {name} to {quantization}", name, folder, quantization)


def _command(tool: _Tool, *arguments: object) -> list[str]:
    try:
        return child_command(tool, *arguments)
    except OSError as error:
        raise _cannot_start(tool, error) from None


def _cannot_start(tool: _Tool, reason: OSError) -> ModelLoadError:
    return ModelLoadError(f"llama.cpp's {tool} cannot be started: {str(reason).rstrip('.')}.")


def _run_worker(tool: _Tool, title: str, name: str, target: Path, *arguments: object) -> None:
    command = _command(tool, target.absolute(), *arguments)
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # It must outlive a signal to our process group, in order to clean up.
            **child_options(command, os.environ | {"HF_HUB_OFFLINE": "1"}),
        )
    except OSError as error:
        raise _cannot_start(tool, error) from None

    def follow(output: Iterable[str], call: Call) -> tuple[bool, str]:
        call.on_cancel.add(child.kill)
        return _follow(() if call.cancelled else output, title)

    with child:
        try:
            # On Windows, Ctrl-C does not end a read, so another thread does the reading.
            n_threads = 2 if sys.platform == "win32" else 1
            ((has_finished, last_lines),) = map_in_order(follow, [child.stdout or ()], Call(), n_threads)
            status = child.wait()
        except BaseException:
            child.kill()
            child.wait()
            raise
    # Status 0 also comes from a program that is no Python, and from any child if the host ignores SIGCHLD.
    if status != 0 or not has_finished:
        raise ModelLoadError(
            f"llama.cpp's {tool} failed on {name} with exit status {status}. "
            f"Look for a GGUF repository of this model. The {tool}'s last words:\n{last_lines}"
        )


def _follow(output: Iterable[str], title: str) -> tuple[bool, str]:
    """Show its progress as one of the Hub client's bars. Returns whether it finished, and the end of its log."""
    from huggingface_hub.utils.tqdm import tqdm

    log: deque[str] = deque(maxlen=8)
    has_finished, style = False, "{l_bar}{bar}| {elapsed}"
    with tqdm(desc=title, total=100, bar_format=style) as bar:  # type: ignore[no-untyped-call]
        for line in output:
            if progress := _PROGRESS.match(line):
                percent = progress["percent"] or 100 * int(progress["tensor"]) // int(progress["tensors"])
                bar.update(int(percent) - bar.n)
            elif line.strip() == FINISHED:
                has_finished = True
            elif line.strip():
                log.append(line)
    return has_finished, "".join(log).rstrip()
