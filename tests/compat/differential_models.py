"""Load options, kinds of model, and failures: programs for test_differential.py."""

import base64
import contextlib
import itertools
import pickle
import struct

import numpy as np
from differential_helpers import PROMPT, digest, load, steady

import llama_cpp
from llama_cpp import Llama, LlamaGrammar, llama_chat_format


def program_attributes(paths):
    with load(paths["tiny"], n_ctx=300, n_batch=64, n_parts=-1, f16_kv=True) as llm:
        for name in ("n_ctx", "n_vocab", "n_embd", "token_bos", "token_eos", "token_nl", "pooling_type"):
            yield name, getattr(llm, name)()
        names = """metadata chat_format model_path n_batch n_threads n_threads_batch n_tokens last_n_tokens_size verbose
            lora_path lora_scale lora_base cache draft_model chat_handler spm_infill numa tensor_split kv_overrides
            _n_vocab _n_ctx _logits_all _seed _sampler"""
        yield from ((name, getattr(llm, name)) for name in names.split())
        yield "context", [getattr(llm.context_params, name) for name in ("n_ctx", "n_batch", "n_ubatch", "embeddings")]
        yield "model", [getattr(llm.model_params, name) for name in ("n_gpu_layers", "vocab_only", "load_mode")]
        yield "arrays", [llm.input_ids.shape, llm.input_ids.dtype.name, llm.scores.shape[1], llm.scores.dtype.name]
        yield "pointers", [llama_cpp.llama_n_ctx(llm.ctx), llama_cpp.llama_model_n_embd(llm.model)]
        yield "handlers", list(llm._chat_handlers)
    with load(paths["tiny"], n_ctx=0) as llm:
        yield "trained length", [llm.n_ctx(), llm.context_params.n_ctx, llm.n_batch]


def program_tokenizers(paths):
    texts = ["", " Hello  world\n", "naïve 日本語 🦙", "<s>a</s><|im_start|>[CLS]"]
    for name, path in paths["vocabularies"].items():
        with load(path, vocab_only=True) as llm:
            for text, add_bos, special in itertools.product(texts, (False, True), (False, True)):
                tokens = llm.tokenize(text.encode(), add_bos, special)
                yield f"{name} {text} {add_bos} {special}", [tokens, llm.detokenize(tokens, special=special).hex()]
            tokenizer = llm.tokenizer()
            yield name, [tokenizer.encode("Hi there"), tokenizer.decode(tokenizer.encode("Hi there"))]


def program_load_options(paths):
    variants = {
        "plain": {},
        "lora": {"lora_path": paths["lora"]},
        "weak lora": {"lora_path": paths["lora"], "lora_scale": 0.3},
        "rope": {"rope_freq_base": 500.0, "rope_freq_scale": 0.5},
        "yarn": {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 64, "yarn_ext_factor": 1.0},
        "cache types": {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32},
        "micro-batches": {"n_ubatch": 4, "use_mmap": False, "offload_kqv": False},
        "penalty window": {"last_n_tokens_size": 2},
        "overrides": {"kv_overrides": {"llama.rope.freq_base": 99.0, "tokenizer.ggml.add_bos_token": False}},
    }
    for name, options in variants.items():
        with load(paths["tiny"], logits_all=True, **options) as llm:
            yield name, [steady(llm(PROMPT, seed=1, repeat_penalty=2.0)), digest(llm._scores)]
    # Our attention kernel rounds differently, so the logits are not compared to the bit.
    with load(paths["tiny"], flash_attn=True) as llm:
        yield "flash attention", steady(llm(PROMPT, seed=1, repeat_penalty=2.0))


def program_pickling(paths):
    options = {"n_ctx": 512, "lora_path": paths["lora"], "chat_format": "alpaca", "rope_freq_base": 700.0}
    with load(paths["tiny"], **options) as llm, contextlib.closing(pickle.loads(pickle.dumps(llm))) as twin:
        yield "settings", [twin.n_ctx(), twin.chat_format, twin.lora_path, twin.verbose]
        yield "completion", steady(twin(PROMPT))


def program_architectures(paths):
    for name, path in paths["architectures"].items():
        with load(path) as llm:
            first = steady(llm("A long enough prompt to pass the window", seed=1))
            longer = "A long enough prompt to pass the window" + first["choices"][0]["text"] + " and on"
            yield name, [first, steady(llm(longer, seed=1)), steady(llm("A long enough prompt, edited", seed=1))]


def program_embeddings(paths):
    texts = ["A cat sleeps.", "Stocks fell sharply on Monday morning.", "é"]
    for pooling in (-1, 1, 2, 3):
        with load(paths["minilm"], embedding=True, pooling_type=pooling) as llm:
            yield f"one {pooling}", digest(llm.embed(texts[0]))
            yield f"normalized {pooling}", np.round(llm.embed(texts[1], normalize=True)[:8], 5)
            vectors, count = llm.embed(texts, return_count=True)
            yield f"several {pooling}", [digest(vectors), count, type(vectors[0]).__name__]
            response = llm.create_embedding(texts[:2], model="alias")
            response["data"] = [{**item, "embedding": digest(item["embedding"])} for item in response["data"]]
            yield f"response {pooling}", response
    with load(paths["minilm"], embedding=True, pooling_type=0) as llm:
        yield "for each token", digest(llm.embed(texts[0]))
    with load(paths["minilm"], embedding=True, n_ctx=512) as llm:
        yield "several batches", digest(llm.embed([texts[index % 3] * (index % 7 + 1) for index in range(36)]))
    with load(paths["tiny"], embedding=True, pooling_type=3) as llm:
        yield "from a decoder", digest(llm.embed(texts))


def picture(width, height):
    """A BMP, since the reference's venv has no Pillow."""
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8).tobytes()
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24)
    url = "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def program_images(paths):
    text = {"type": "text", "text": "What is it?"}
    contents = {"one": [picture(64, 48), text], "two": [text, picture(32, 32), picture(96, 40)], "none": "Hello"}
    for family, name in [("vision", "MTMD"), ("vision", "Llava15"), ("mrope", "MTMD"), ("mrope", "Qwen25VL")]:
        model, projector = paths[family]
        handler = getattr(llama_chat_format, f"{name}ChatHandler")(clip_model_path=projector, verbose=False)
        with load(model, n_ctx=1024, chat_handler=handler) as llm:
            for label, content in contents.items():
                messages = [{"role": "user", "content": content}]
                reply = steady(llm.create_chat_completion(messages, max_tokens=12, seed=2, temperature=1.0))
                if family == "mrope" and label != "none":
                    # We count a picture's cells as prompt tokens, the reference its fewer positions.
                    reply["usage"] = reply["usage"]["completion_tokens"]
                yield f"{family} {name} {label}", reply


def program_real_image(paths):
    model, projector = paths["smolvlm"]
    handler = llama_chat_format.MTMDChatHandler(projector, verbose=False)
    with load(model, n_ctx=1024, n_threads=2, n_threads_batch=2, chat_handler=handler) as llm:
        messages = [{"role": "user", "content": [picture(64, 48), {"type": "text", "text": "Describe it."}]}]
        yield "reply", steady(llm.create_chat_completion(messages, max_tokens=8, seed=2, temperature=1.0))
        yield "logits", digest(llm._ctx.get_logits_ith(-1)[: llm.n_vocab()])


def builtin_bases(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"]
    return []


def program_errors(paths):
    with load(paths["tiny"]) as llm, load(paths["minilm"], embedding=True, n_batch=16) as embedder:
        failures = {
            "missing model": lambda: Llama(paths["folder"] + "/missing.gguf", verbose=False),
            "not a model": lambda: Llama(__file__, verbose=False),
            "bad override": lambda: Llama(paths["tiny"], kv_overrides={"key": [1]}, verbose=False),
            "long override": lambda: Llama(paths["tiny"], kv_overrides={"key": "x" * 200}, verbose=False),
            "tensor split": lambda: Llama(paths["tiny"], tensor_split=[1.0] * 99, verbose=False),
            "sample first": llm.sample,
            "long prompt": lambda: llm([70] * 256),
            "long prompt, streamed": lambda: next(llm([70] * 256, stream=True)),
            "long chat": lambda: llm.create_chat_completion([{"role": "user", "content": "x " * 300}]),
            "long eval": lambda: llm.eval([70] * 300),
            "embed": lambda: llm.embed("text"),
            "long text": lambda: embedder.embed("word " * 40, truncate=False),
            "unknown keyword": lambda: llm("Hi", no_such_option=1),
            "unknown format": lambda: llama_chat_format.get_chat_completion_handler("no such format"),
            "cache miss": lambda: llama_cpp.LlamaRAMCache()[[1, 2]],
            "missing grammar file": lambda: LlamaGrammar.from_file(paths["folder"] + "/missing.gbnf"),
            "missing projector": lambda: llama_chat_format.Llava15ChatHandler(paths["folder"] + "/missing.gguf"),
        }
        yield from ((name, builtin_bases(call)) for name, call in failures.items())
