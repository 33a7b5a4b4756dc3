"""The options that name a model, load it and ask it, shared by the commands."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from .._call import Call
from .._compat.detour import call_method
from .._errors import InvalidArgumentError, ModelLoadError
from .._hub import ModelFiles, resolve
from .._hub.selection import is_projector
from .._native import gpu, log
from .._native.system import projector_inputs
from ..llama import Llama, MemoryUsage, estimate_memory
from ._terminal import report

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def layers(text: str) -> int | str:
    return text if text in ("auto", "all") else int(text)


def add_model_options(parser: ArgumentParser, *, optional: bool = False) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?" if optional else None, help="a GGUF file, or owner/name on the Hub")
    add("--filename", metavar="GLOB", help="which of a repository's GGUF files")
    add("--mmproj", metavar="FILE", help="the projector: a file, or a glob within the repository")
    add("--quantize", metavar="TYPE", help="what a repository's safetensors are converted to, such as Q4_K_M")
    add("--verbose", action="store_true", help="show llama.cpp's log, and tracebacks")


def add_generation_options(parser: ArgumentParser, *, max_tokens: int | None, temperature: float) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", metavar="N", type=positive, default=max_tokens, help=f"a reply's most ({max_tokens or 'any'})")
    add("--temperature", metavar="T", type=float, default=temperature, help="0 picks the likeliest token (%(default)s)")
    add("--seed", metavar="N", type=int, help="makes sampling repeatable")
    add("--n-threads", metavar="N", type=positive, help="CPU threads (one a core)")
    add_size_options(parser)


def add_size_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--n-ctx", metavar="N", type=positive, default=8192, help="tokens of context (%(default)s)")
    add("--n-gpu-layers", metavar="N", type=layers, help="a number, all, or auto: what fits (auto)")


def find(arguments: Namespace) -> ModelFiles:
    """The model's local files, downloaded if it names a repository."""
    log.set_verbosity(_verbosity(arguments))
    model, mmproj = arguments.model, arguments.mmproj
    if os.path.exists(model) or model.lower().endswith(".gguf") or not _REPOSITORY.fullmatch(model):
        if arguments.filename is not None:
            raise InvalidArgumentError(f"--filename chooses within a repository, and {model} is a path.")
        if arguments.quantize is not None:
            raise InvalidArgumentError(f"--quantize applies to a repository's safetensors, and {model} is a path.")
        return ModelFiles(model, mmproj, {})
    try:
        if mmproj and os.path.isfile(mmproj):
            return resolve(model, arguments.filename, quantize=arguments.quantize)._replace(mmproj=mmproj)
        return resolve(model, arguments.filename, mmproj_filename=mmproj, quantize=arguments.quantize)
    except ModelLoadError as error:
        # The wording is llama-cpp-python's, and names no way out.
        if arguments.filename is None and not all(map(is_projector, error.candidates)):
            raise ModelLoadError(f"{error}. Choose one with --filename.") from None
        raise


def require_sight(files: ModelFiles) -> None:
    if files.mmproj is None or "image" not in projector_inputs(files.mmproj):
        raise InvalidArgumentError("Pictures need a vision model and its projector. Name that with --mmproj.")


def load(files: ModelFiles, arguments: Namespace, **options: Any) -> Llama:
    chosen = _size_options(arguments) | {"n_threads": arguments.n_threads}
    chosen |= {"n_threads_batch": arguments.n_threads, "verbosity": _verbosity(arguments)}
    llm = Llama(files.model, files.mmproj, **(files.options | chosen | options))
    if chosen["n_gpu_layers"] and not arguments.verbose and (warning := gpu.warning(llm.model_params)):
        report(warning)  # the log, which has it too, is off
    return llm


def estimate(files: ModelFiles, arguments: Namespace) -> MemoryUsage:
    return estimate_memory(files.model, files.mmproj, **(files.options | _size_options(arguments)))


def _size_options(arguments: Namespace) -> dict[str, Any]:
    layers = arguments.n_gpu_layers
    if layers is None:
        # Nobody asked for a GPU, so a machine that plainly has none gets no warning.
        layers = "auto" if gpu.is_present() or gpu.faults() else 0
    return {"n_ctx": arguments.n_ctx, "n_gpu_layers": layers}


def load_vocabulary(files: ModelFiles, arguments: Namespace) -> Llama:
    return Llama(files.model, vocab_only=True, verbosity=_verbosity(arguments))


def _verbosity(arguments: Namespace) -> str:
    return "info" if arguments.verbose else "none"


def user_message(text: str, pictures: list[str]) -> dict[str, Any]:
    # Absolute, so that a file named "data:..." is not taken for a URL.
    sources = [os.path.abspath(picture) if os.path.lexists(picture) else picture for picture in pictures]
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": source}} for source in sources]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def ask(llm: Llama, messages: list[Any], arguments: Namespace, call: Call | None = None, **options: Any) -> Any:
    system: list[Any] = [{"role": "system", "content": arguments.system}] if arguments.system else []
    chosen = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "seed")}
    chosen |= {"literal_special_tokens": True, **options}
    return call_method(llm, "create_chat_completion", call, system + messages, **chosen)
