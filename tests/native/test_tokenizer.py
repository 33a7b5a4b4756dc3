"""Long texts reach llama.cpp's tokenizer in pieces. Its own tokens for the whole text are the oracle."""

import os
import random
import re
import signal
import struct
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import llama_cpp
from llama_cpp import ClosedError, InvalidArgumentError, Llama
from llama_cpp._native.projector import Projector, Text
from tests.safety.support import in_child, load, on_thread, same
from tests.safety.test_interrupts import press_ctrl_c_during
from tests.support import models

VOCABULARIES = sorted(path.stem.removeprefix("ggml-vocab-") for path in models.LLAMA_CPP_MODELS.glob("*vocab-*.gguf"))
SEEDS = int(os.environ.get("LLAMA_TEST_TOKENIZER_SEEDS", "1"))
WORDS = [
    *[
        "the",
        "Quick",
        "BROWN",
        "a",
        "I",
        "x",
        "don't",
        "we'LL",
        "'s",
        "7",
        "42",
        "1234567",
        "3.14",
        "naïve",
        "Привет",
        "汉字",
        "语言",
        "かな",
        "한글",
        "ไทย",
        "😀",
        "▁",
        "٣",
        "é",
    ],
    *",.;/\"'!_<>|$-(",
    *[" "] * 16,
    *["  ", "     ", "\n", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\uff0c", "。", "\0", "\u200c"],
]
MALFORMED = [b"\xff", b"\xe2", b"\xe2\x96", b"\x81", b"\xf0\x9f", b"\xc3"]


def vocabulary(name):
    return Llama(models.vocab(name), vocab_only=True, verbose=False)


def with_pre_tokenizer(name, folder):
    def entry(value):
        return b"tokenizer.ggml.pre" + struct.pack("<IQ", 8, len(value)) + value.encode()

    data = Path(models.vocab("gpt-2")).read_bytes()
    assert entry("gpt-2") in data
    (path := Path(folder, "vocab.gguf")).write_bytes(data.replace(entry("gpt-2"), entry(name)) + bytes(32))
    return Llama(str(path), vocab_only=True, verbose=False)


def pre_tokenizers():
    """One name for each kind that works on GPT-2's bytes."""
    source = (models.LLAMA_CPP_MODELS.parent / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    kinds = {
        kind: name for name, kind in re.findall(r'tokenizer_pre == "([^"]+)"[^{;]*\{[^}]*?_PRE_TYPE_(\w+)', source)
    }
    assert len(kinds) > 60
    other_bytes = ("GEMMA4", "MMBERT", "SARVAM_MOE", "DOMYN_SMALL", "WHITESPACE", "SOPRANO")
    return [name for kind, name in kinds.items() if kind not in other_bytes]


def at_once(llm, text, add_special, special):
    out = (llama_cpp.llama_token * (3 * len(text) + 8))()
    count = llama_cpp.llama_tokenize(llm._model.vocab, text, len(text), out, len(out), add_special, special)
    return out[:count]


def special_texts(llm):
    vocab, kinds = llm._model.vocab, llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
    tokens = [token for token in range(llm.n_vocab()) if llama_cpp.llama_vocab_get_attr(vocab, token) & kinds]
    return [llama_cpp.llama_vocab_get_text(vocab, token) for token in tokens]


def random_text(rng, size, specials=()):
    """Few distinct words at a time, so that rare neighbours meet at the cuts."""
    words, parts = [word.encode() for word in WORDS] + MALFORMED, []
    while size > 0:
        chosen = rng.sample(words, rng.choice([6, 12, 40]))
        for spelling in rng.choices(specials, k=2) if specials else ():
            chosen += [spelling, spelling[: len(spelling) // 2]]
        parts.append(b"".join(rng.choices(chosen, k=100)))
        size -= len(parts[-1])
    return b"".join(parts)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_pieces_give_the_tokens_of_the_whole(name):
    with vocabulary(name) as llm:
        specials = special_texts(llm)
        for seed in range(SEEDS):
            rng = random.Random(f"{name} {seed}")
            plain, mixed = random_text(rng, 100_000), random_text(rng, 18_000, specials)
            for text, special in ((mixed, True), (mixed, False), (mixed[:3000] + plain + mixed[:3000], True)):
                add_special = rng.random() < 0.5
                same_tokens = llm.tokenize(text, add_special, special) == at_once(llm, text, add_special, special)
                assert same_tokens, (seed, len(text), add_special, special)


def test_every_pre_tokenizer_starts_afresh_at_a_cut(tmp_path):
    for name in pre_tokenizers():
        with with_pre_tokenizer(name, tmp_path) as llm:
            for seed in range(SEEDS):
                text = random_text(random.Random(f"{name} {seed}"), 70_000)
                same_tokens = llm.tokenize(text, False) == at_once(llm, text, False, False)
                assert same_tokens, (name, seed)


def growth(work, size):
    """How much more CPU ten times the size takes. llama.cpp offers nothing to count; quadratic is near 100."""

    def spent(size):
        start = time.process_time()
        work(size)
        return time.process_time() - start

    return spent(size * 10) / max(spent(size), spent(size))


@pytest.mark.parametrize(
    ("name", "unit", "count"),
    [
        ("qwen2", "<|im_start|>user\nHi<|im_end|>\n", 800),
        ("phi-3", "<|user|> Hi<|end|>\n", 1000),
        ("llama-spm", "😀\n", 15_000),
        ("bert-bge", "[SEP] hi ", 2000),
        ("nomic-bert-moe", "hi <mask>", 2000),
    ],
)
def test_work_grows_with_the_text_and_not_its_square(name, unit, count):
    with vocabulary(name) as llm:
        assert growth(lambda size: llm.tokenize(unit.encode() * size, special=True), count) < 30


def test_text_beside_media_is_cut_in_the_same_way():
    with load("vision") as llm, closing(load_projector(llm)) as projector:

        def tokens(text):
            owner, (chunk,) = projector.split([Text(text, True)], False)
            owner.close()
            return chunk

        specials = special_texts(llm)
        text = random_text(random.Random(0), 40_000, specials)
        assert tokens(text) == at_once(llm, text, False, True)
        assert growth(lambda size: tokens((specials[0] + b"a few words.") * size), 2000) < 30


def load_projector(llm):
    return Projector.load(llm._engine.model, models.tiny_vision()[1], use_gpu=False, n_threads=1, flash_attn_type=0)


@pytest.mark.parametrize(
    ("name", "unit", "longest"),
    [("deepseek-llm", " ", 4096), ("jais-2", "\u3000", 65536), ("superbpe", "1", 4096), ("tekken-num3", "٣", 16384)],
)
def test_a_run_that_a_pre_tokenizer_is_quadratic_in_is_refused(name, unit, longest, tmp_path):
    with with_pre_tokenizer(name, tmp_path) as llm:
        with pytest.raises(InvalidArgumentError, match=f"more than {longest} .* in a row"):
            llm.tokenize(f"x{unit * (longest + 1)}$".encode())
        assert llm.tokenize(f"x{unit * 100}$".encode() * 700)


@pytest.mark.skipif(sys.platform != "linux", reason="reads another thread's CPU clock")
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "gemma-4", "bert-bge", "nomic-bert-moe"])
@in_child
def test_ctrl_c_stops_a_long_text(name):
    with vocabulary(name) as llm:
        text, start = b"The quick brown fox, 42 times.\n" * 20_000, time.thread_time()
        llm.tokenize(text)
        a_fiftieth = time.thread_time() - start
        spent = press_ctrl_c_during("shim_tokenize")
        with pytest.raises(KeyboardInterrupt):
            llm.tokenize(text * 50)
        assert spent[0] < 10 * a_fiftieth


@pytest.mark.skipif(sys.platform != "linux", reason="reads another thread's CPU clock")
@in_child
def test_a_handled_signal_loses_nothing_and_a_close_stops_the_text():
    with vocabulary("llama-bpe") as llm:
        text = b"The quick brown fox, 42 times.\n" * 30_000
        expected = llm.tokenize(text)
        signal.signal(signal.SIGINT, lambda *_: None)
        calls = press_ctrl_c_during("shim_tokenize")
        assert llm.tokenize(text) == expected
        same(len(calls), 2)
        outcome = on_thread(lambda: llm.tokenize(text * 50))
        time.sleep(0.3)
    same(outcome(), ClosedError)
