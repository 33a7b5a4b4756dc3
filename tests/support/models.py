"""Paths of the models that tests use. Each is made on first use and kept in build/test-models."""

import functools
import hashlib
import json
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tests.support.process import ROOT

CACHE = ROOT / "build" / "test-models"
LLAMA_CPP_MODELS = ROOT / "vendor" / "llama.cpp" / "models"
TINY_WRITERS = ("tests/support/tiny_text.py", "tests/support/tiny_projectors.py")
CONVERTER = ("llama_cpp/_hub/worker.py", "vendor/pin.json")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Pair(NamedTuple):
    model: str
    mmproj: str


def smollm():
    """SmolLM2-135M-Instruct, Q8_0."""
    return _converted(SMOLLM, "q8_0").model


def smollm_large(quantization):
    """SmolLM2-1.7B-Instruct. For benchmarks only: the download is 3.4 GB, and quantizing takes minutes."""
    return _converted(SMOLLM_LARGE, "auto", quantization=quantization).model


def smolvlm():
    """SmolVLM-256M-Instruct, Q8_0, with an F16 projector that cuts a picture into 2 tiles, not 17."""
    return _converted(SMOLVLM, "q8_0", longest_edge=512)


def minilm():
    """all-MiniLM-L6-v2, F16."""
    return _converted(MINILM, "f16").model


def reranker():
    """The cross-encoder ms-marco-MiniLM-L6-v2, F16."""
    return _converted(RERANKER, "f16").model


def checkpoint(repo_id, longest_edge=None):
    """The files of a real safetensors repository, as name: bytes."""
    from huggingface_hub import snapshot_download

    snapshot = Path(snapshot_download(repo_id, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    files = {path.relative_to(snapshot).as_posix(): path.read_bytes() for path in snapshot.rglob("*") if path.is_file()}
    if longest_edge:
        settings = {**json.loads(files["preprocessor_config.json"]), "size": {"longest_edge": longest_edge}}
        files["preprocessor_config.json"] = json.dumps(settings).encode()
    return files


def vocab(name):
    """A real vocabulary without weights, such as "llama-spm", "qwen2" or "bert-bge"."""
    return str((LLAMA_CPP_MODELS / f"ggml-vocab-{name}.gguf").resolve(strict=True))


def template(name):
    """The file of a real chat template, such as "Qwen-Qwen3-0.6B"."""
    return str((LLAMA_CPP_MODELS / "templates" / f"{name.removesuffix('.jinja')}.jinja").resolve(strict=True))


def tiny():
    """A llama with a ChatML template. Like all tiny models it says printable ASCII and never ends by itself."""
    return _tiny("tiny_text", "write_llama", 1)


def tiny_recurrent():
    return _tiny("tiny_text", "write_recurrent", 2)


def tiny_hybrid():
    return _tiny("tiny_text", "write_hybrid", 3)


def tiny_swa():
    """Its sliding window is 16 tokens."""
    return _tiny("tiny_text", "write_sliding_window", 4)


def tiny_windowed_hybrid():
    return _tiny("tiny_text", "write_windowed_hybrid", 14)


def tiny_suppressing(characters):
    """`tiny()`, whose file lists these characters as tokens that must never be said."""
    return _tiny("tiny_text", "write_suppressing", 1, characters)


def tiny_causal_reranker():
    """Like Qwen3-Reranker: a language model with a template for pairs."""
    return _tiny("tiny_text", "write_causal_reranker", 15)


def tiny_cross_encoder(tokenizer="bert", head="score", has_types=True):
    """`tokenizer` is "bert" or XLM-R's "t5". `head` is labels with commas, "no-pooler" or "no-classifier"."""
    return _tiny("tiny_text", "write_cross_encoder", 16, tokenizer, head, has_types)


def tiny_moe():
    return _tiny("tiny_text", "write_moe", 5)


def tiny_guessable():
    """A llama whose next token depends on the history only about half the time."""
    return _tiny("tiny_text", "write_guessable", 10)


def tiny_mtp(parts="all"):
    """Like Qwen 3.5: a hybrid with a prediction head. "trunk" leaves the head out, and "head" the rest."""
    return _tiny("tiny_text", "write_mtp", 11, parts)


def tiny_eagle():
    """An EAGLE-3 model for `tiny_guessable()` or `tiny_mtp()`."""
    return _tiny("tiny_text", "write_eagle", 13)


def tiny_lora(seed=0):
    """An adapter for `tiny()`."""
    return _tiny("tiny_text", "write_lora", 100 + seed)


def tiny_activated_lora(invocation):
    """`tiny_lora()` as an aLoRA, which acts from these capital letters on."""
    return _tiny("tiny_text", "write_lora", 100, "llama", invocation)


def tiny_vision():
    """Like SmolVLM: a picture is 2 chunks of 16 tokens."""
    return _tiny_pair("write_llama", "write_tiled", 6)


def tiny_mrope():
    """Like Qwen2-VL: a token for each 16 x 16 pixels, 4 to 64 of them, and fewer positions than tokens."""
    return _tiny_pair("write_mrope", "write_mrope", 7)


def tiny_non_causal():
    """Like Gemma 3: a sliding window, and a picture is 16 tokens that must share one micro-batch."""
    return _tiny_pair("write_sliding_window", "write_non_causal", 8)


def tiny_variable_non_causal():
    """Like Gemma 4: a token for each 8 x 8 pixels, 70 to 1,120 of them, which must share one micro-batch."""
    return _tiny_pair("write_sliding_window", "write_variable_non_causal", 8)


def tiny_audio():
    """Like Ultravox: hears 16 kHz, and does not see."""
    return _tiny_pair("write_llama", "write_audio", 9)


def _tiny_pair(model_writer, projector_writer, seed):
    return Pair(_tiny("tiny_text", model_writer, seed, True), _tiny("tiny_projectors", projector_writer, seed))


@functools.cache
def _tiny(module, writer, *args):
    name = "-".join([module, writer.removeprefix("write_"), *map(str, args)])

    def write(folder):
        # Imported late: memory tests should not carry the gguf package.
        getattr(import_module(f"tests.support.{module}"), writer)(folder / f"{name}.gguf", *args)

    return str(_cached(name, TINY_WRITERS, write) / f"{name}.gguf")


@functools.cache
def _converted(repo_id, model_type, longest_edge=None, quantization=None):
    def write(folder):
        from llama_cpp._hub.convert import run_converter, run_quantizer

        source = folder / repo_id.partition("/")[2]
        for name, content in checkpoint(repo_id, longest_edge).items():
            (source / name).parent.mkdir(exist_ok=True, parents=True)
            (source / name).write_bytes(content)
        run_converter(source, folder, repo_id, model_type=model_type, projector_type="f16")
        shutil.rmtree(source)
        if quantization:
            run_quantizer(folder, repo_id, quantization)

    folder = _cached(f"{repo_id.partition('/')[2]}-{quantization or model_type}-{longest_edge}", CONVERTER, write)
    return Pair(str(folder / "model.gguf"), str(folder / "mmproj.gguf"))


def _cached(name, sources, write):
    """The folder that `write` fills. It appears whole or not at all, and anew when one of `sources` changes."""
    digest = hashlib.sha256(b"".join((ROOT / source).read_bytes() for source in sources)).hexdigest()
    folder = CACHE / f"{name}-{digest[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f".{name}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                staged = Path(scratch, name)
                staged.mkdir()
                write(staged)
                staged.rename(folder)
    return folder
