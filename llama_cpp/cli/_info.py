"""`llama-cpp info`: what a bug report needs to say of the build and the model."""

import platform
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from .. import __version__
from .._errors import ModelLoadError
from .._hub import ModelFiles
from .._library import library_folder
from .._native import gpu, kernels, system
from .._native.process import usable_cores
from . import _model
from ._terminal import Parser, inert, one_line


def run(argv: list[str]) -> int:
    parser = Parser("llama-cpp info", description="Describe this build and, without loading its weights, a model.")
    _model.add_model_options(parser, optional=True)
    _model.add_size_options(parser)
    parser.add_argument("--template", action="store_true", help="print only the model's chat template, in full")
    arguments = parser.parse_args(argv)
    for option in ("template", "filename", "mmproj", "quantize"):
        if getattr(arguments, option) and arguments.model is None:
            parser.error(f"--{option} needs a MODEL")
    if arguments.template:
        print(inert(_template(arguments)))
        return 0
    of_model = [] if arguments.model is None else list(_model_facts(arguments))
    for label, value in (*_build_facts(), *of_model):
        print(f"{label + ':':<14}{one_line(value)}")
    return 0


def _build_facts() -> Iterator[tuple[str, object]]:
    backends = system.backends()
    yield "version", __version__
    yield "llama.cpp", system.commit()
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield "libraries", library_folder()
    yield "backends", ", ".join(backends)
    for device in system.devices():
        yield "device", f"{device.name}, {device.description}, {device.memory_bytes / 2**30:.1f} GiB"
    label, reasons = ("not used", gpu.unused_backends()) if gpu.is_present() else ("no GPU", gpu.reasons_for_none())
    yield from ((label, reason) for reason in reasons)
    yield "CPU cores", usable_cores()
    yield "CPU features", " ".join(backends.get("CPU", ()))
    yield "CPU kernels", kernels.describe()


def _model_facts(arguments: Namespace) -> Iterator[tuple[str, object]]:
    files = _model.find(arguments)
    with _model.load_vocabulary(files, arguments) as llm:
        model, architecture = llm._backend.model, llm.metadata.get("general.architecture")
        yield "model", files.model
        yield "name", llm.metadata.get("general.name", "none")
        yield "architecture", architecture
        yield "size", f"{model.n_params:,} parameters, {_mebibytes(model.size)}"
        yield "context", llm.metadata.get(f"{architecture}.context_length", "unknown")
        yield "vocabulary", model.n_vocab
        templates = [
            f"{name.partition('.')[2]} ({len(text)} characters)" for name, text in model.chat_templates.items()
        ]
        yield "template", ", ".join(templates) or "none"
    inputs = []
    if files.mmproj is not None:
        if not (inputs := system.projector_inputs(files.mmproj)):
            raise ModelLoadError(f"{files.mmproj} is not a projector for pictures or sound.")
        yield "projector", files.mmproj
    yield "modalities", ", ".join(["text", *inputs])
    yield from _memory_facts(files, arguments)


def _memory_facts(files: ModelFiles, arguments: Namespace) -> Iterator[tuple[str, object]]:
    try:
        usage = _model.estimate(files, arguments)
    except ModelLoadError as error:  # the rest still describes a bare vocabulary, or a file that is cut short
        yield "memory", f"unknown. {error}"
        return
    yield "memory", f"{_mebibytes(usage.total)} with --n-ctx {arguments.n_ctx}"
    for name, device in usage.devices.items():
        parts = (f"{use} {_mebibytes(n_bytes)}" for use, n_bytes in asdict(device).items() if n_bytes)
        yield f"on {name}", ", ".join(parts)


def _mebibytes(n_bytes: int) -> str:
    return f"{n_bytes / 2**20:,.1f} MiB"


def _template(arguments: Namespace) -> str:
    with _model.load_vocabulary(_model.find(arguments), arguments) as llm:
        if not (template := llm.metadata.get("tokenizer.chat_template")):
            raise ModelLoadError(f"{arguments.model} has no chat template.")
        return template
