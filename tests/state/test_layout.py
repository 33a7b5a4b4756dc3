"""state_blob.py reads llama.cpp's states by a layout that no header promises."""

import hashlib
import re

import pytest

from llama_cpp._engine import state_blob
from tests.support import models
from tests.support.process import ROOT

# Of llama.cpp's functions that write a state, as they were when state_blob.py was last compared with them.
WRITERS = {
    "llama-context.cpp": "cc85eeae",
    "llama-kv-cache-dsa-iswa.cpp": "f76b4ef4",
    "llama-kv-cache-dsa.cpp": "8d6b7edc",
    "llama-kv-cache-dsv4.cpp": "75289b3d",
    "llama-kv-cache-iswa.cpp": "fe077375",
    "llama-kv-cache-msa.cpp": "2bd9012c",
    "llama-kv-cache.cpp": "704d1f0d",
    "llama-memory-hybrid-idx.cpp": "18742e2d",
    "llama-memory-hybrid-iswa.cpp": "544a9fa1",
    "llama-memory-hybrid.cpp": "e8809cec",
    "llama-memory-recurrent.cpp": "c45fd86d",
}


def writers():
    found = {}
    for path in sorted((ROOT / "vendor" / "llama.cpp" / "src").glob("*.cpp")):
        code = re.sub(r"//.*|LLAMA_LOG_\w+\(.*\);", "", path.read_text(encoding="utf-8"))
        if bodies := re.findall(r"^\w[^\n(]*::state_write\w*\(.*?^\}", code, re.DOTALL | re.MULTILINE):
            found[path.name] = hashlib.sha256("".join("".join(bodies).split()).encode()).hexdigest()[:8]
    return found


def test_llama_cpp_writes_states_as_it_did():
    """The tiny models cover only some kinds of memory, and a changed layout may fit another reading by chance."""
    assert writers() == WRITERS, (
        "Compare state_blob.py with state_write* in the files that differ; then update WRITERS."
    )


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize(
    ("model", "memories"),
    [
        (models.tiny, ["attention"]),
        (lambda: models.tiny_mrope().model, ["attention"]),
        (models.tiny_swa, ["attention", "attention"]),
        (models.tiny_recurrent, ["recurrent"]),
        (models.tiny_hybrid, ["attention", "recurrent"]),
    ],
)
def test_a_state_is_read_as_what_it_holds(load, model, memories, flash_attn):
    llm = load(model(), flash_attn=flash_attn)
    llm.eval([70, 71, 72, 73, 74])
    for memory, kind in zip(state_blob._memories(llm.save_state().llama_state), memories, strict=True):
        assert sorted(memory.positions) == ([0, 1, 2, 3, 4] if kind == "attention" else [4])
        assert {value.transposed for value in memory.values} == ({not flash_attn} if kind == "attention" else set())
