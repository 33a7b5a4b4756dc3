import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from gguf import GGUFReader, LlamaFileType
from huggingface_hub import scan_cache_dir
from safetensors.numpy import save

from llama_cpp import Llama
from llama_cpp._errors import InvalidArgumentError, ModelLoadError
from llama_cpp._hub import resolve
from llama_cpp._hub.convert import QUANTIZATIONS, checkpoint_files, run_converter, run_quantizer
from tests.support import models
from tests.support.process import ROOT, python_command

REPO = "acme/checkpoint"

# An architecture for which the converter trusts the repository's tokenizer code.
NEEDS_CODE = {
    "config.json": json.dumps(
        {
            "architectures": ["QWenLMHeadModel"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "num_attention_heads": 1,
            "vocab_size": 4,
        }
    ).encode(),
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]}}).encode(),
    "model.safetensors": save({"transformer.wte.weight": np.zeros((4, 32), np.float32)}),
}


@pytest.fixture(scope="module")
def minilm_files():
    models.minilm()  # now, before the stand-in takes the Hub's place
    return models.checkpoint(models.MINILM)


def leftovers(folder):
    # Unlike rglob, os.walk passes over a folder that vanishes under it.
    paths = [Path(root, name) for root, folders, files in os.walk(folder) for name in (*folders, *files)]
    return [path for path in paths if path.suffix == ".gguf" or path.name.startswith(".draft-")]


def wait_for(condition):
    while not (result := condition()):
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_data_is_downloaded():
    needed = ["README.md", "config.json", "model-1.safetensors", "tokenizer.model", "2_Dense/model.safetensors"]
    others = ["modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "demo.png"]
    assert checkpoint_files(needed + others) == needed


@pytest.mark.parametrize("names", [["config.json", "pytorch_model.bin"], ["config.json", "adapter_model.safetensors"]])
def test_a_repository_with_nothing_to_convert(hub, names):
    hub.publish(REPO, dict.fromkeys(names, b"x"))
    with pytest.raises(ModelLoadError, match=r"No file found.*\*\.gguf"):
        resolve(REPO)


def test_a_missing_extra_is_reported_before_any_download(hub, monkeypatch):
    hub.publish(REPO, NEEDS_CODE)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"requires torch.*`convert` extra"):
        resolve(REPO)
    assert hub.downloads == []


def test_one_conversion_serves_rivals_later_calls_and_offline_use(minilm_files, hub, cache, monkeypatch):
    def load(_=None):
        files = resolve(REPO)
        return files, os.stat(files.model).st_mtime_ns

    commit = hub.publish(REPO, minilm_files)
    (repository := cache / "models--acme--checkpoint").mkdir(parents=True)
    (stale := repository / "gguf" / ".draft-of-a-power-cut").mkdir(parents=True)
    (stale / "model.gguf").write_bytes(b"GGUF")
    with ThreadPoolExecutor(3) as pool:
        first, *rivals = pool.map(load, range(3))
    assert rivals == [first, first]
    model = repository / "gguf" / commit / "model.gguf"
    assert first[0] == (str(model), None, {"embedding": True})
    assert leftovers(cache) == [model]
    assert scan_cache_dir(cache).warnings == []

    monkeypatch.setitem(sys.modules, "torch", None)
    shutil.rmtree(repository / "snapshots")
    assert load() == first
    hub.publish(REPO, {**minilm_files, "README.md": b"A new revision"})
    with pytest.raises(ImportError, match="Converting"):
        load()
    hub.stop()
    assert load() == first


def test_a_conversion_is_quantized_once_and_only_the_result_stays(minilm_files, hub, cache, capsys, monkeypatch):
    commit = hub.publish(REPO, minilm_files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS", False)
    with (
        Llama.from_pretrained(REPO, quantize="q4_k_m", verbose=False) as llm,
        Llama(models.minilm(), embedding=True, verbose=False) as plain,
    ):
        model = Path(llm.model_path)
        assert np.dot(*(each.embed("A cat sat on the mat.", normalize=True) for each in (llm, plain))) > 0.98
    assert re.search(r"Quantizing acme/checkpoint to Q4_K_M: 100%", capsys.readouterr().err)
    assert leftovers(cache) == [model]
    assert model.parent.name == f"{commit}-Q4_K_M"
    assert GGUFReader(model).fields["general.file_type"].contents() == LlamaFileType.MOSTLY_Q4_K_M

    monkeypatch.setitem(sys.modules, "torch", None)
    hub.stop()
    assert resolve(REPO, quantize="Q4_K_M").model == str(model)
    for other in (None, "Q8_0"):
        with pytest.raises(ImportError, match="Converting"):
            resolve(REPO, quantize=other)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_every_offered_type_needs_no_importance_matrix(tmp_path, quantization):
    shutil.copy(models.tiny_moe(), model := tmp_path / "model.gguf")
    run_quantizer(tmp_path, REPO, quantization)
    assert GGUFReader(model).fields["general.file_type"].contents() == LlamaFileType[f"MOSTLY_{quantization}"]


def test_tensors_that_came_quantized_are_taken_too(tmp_path):
    shutil.copy(models.tiny(), model := tmp_path / "model.gguf")
    for quantization in ("Q8_0", "Q4_0"):
        run_quantizer(tmp_path, REPO, quantization)
    assert GGUFReader(model).fields["general.file_type"].contents() == LlamaFileType.MOSTLY_Q4_0


def test_a_failed_quantization_says_why_and_leaves_nothing(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"not a model")
    with pytest.raises(ModelLoadError, match=r"(?s)quantizer failed on acme/checkpoint.*invalid magic"):
        run_quantizer(tmp_path, REPO, "Q4_K_M")
    assert not tmp_path.exists()


@pytest.mark.parametrize(
    ("files", "quantize", "message"),
    [
        (NEEDS_CODE, "Q4", "one of Q8_0, .*, not 'Q4'"),
        (NEEDS_CODE, True, "not True"),
        ({"model-Q4_K_M.gguf": b"GGUF"}, "Q4_K_M", r"file name '\*Q4_K_M\*'"),
    ],
)
def test_quantize_is_refused_before_any_download(hub, files, quantize, message):
    hub.publish(REPO, files)
    with pytest.raises(InvalidArgumentError, match=message):
        resolve(REPO, quantize=quantize)
    assert hub.downloads == []


def test_the_code_of_a_repository_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, witness = tmp_path / "source", tmp_path / "witness"
    source.mkdir()
    for name, data in {**NEEDS_CODE, "custom.py": f"open({str(witness)!r}, 'w')".encode()}.items():
        (source / name).write_bytes(data)
    with pytest.raises(ModelLoadError, match=r"(?s)converter failed on acme/checkpoint.*code from its repository"):
        run_converter(source, tmp_path / "target", REPO, model_type="auto", projector_type="f16")
    assert not witness.exists()
    assert leftovers(tmp_path) == []


@pytest.mark.skipif(os.name != "posix", reason="signals and process groups")
@pytest.mark.parametrize(
    ("victim", "signal_name", "last_words"),
    [
        ("group", "SIGINT", "KeyboardInterrupt"),
        ("group", "SIGKILL", ""),
        ("caller", "SIGTERM", ""),
        ("converter", "SIGKILL", "exit status -9"),
    ],
)
def test_an_interrupted_conversion_leaves_no_file_and_no_process(
    minilm_files, hub, cache, victim, signal_name, last_words
):
    hub.publish(REPO, minilm_files)
    command = python_command(f"""
        import signal
        from llama_cpp._hub import resolve
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        resolve({REPO!r})
    """)
    with psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True) as caller:
        wait_for(lambda: leftovers(cache) or caller.poll() is not None)
        (converter,) = wait_for(caller.children)
        wait_for(lambda: converter.num_threads() > 1)
        # The converter is still starting. This stands for what it would have written a moment later.
        (draft,) = leftovers(cache)
        Path(draft, "model.gguf").write_bytes(b"GGUF")
        os.kill(
            {"group": -caller.pid, "caller": caller.pid, "converter": converter.pid}[victim],
            signal.Signals[signal_name],
        )
        assert last_words in caller.communicate()[1]
    wait_for(lambda: has_ended(converter))
    assert leftovers(cache) == []
