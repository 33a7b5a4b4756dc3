"""Each public member of `Llama`, on each kind of instance, gives a result or a `LlamaError`."""

import inspect

import pytest

from llama_cpp import LLAMA_POOLING_TYPE_RANK, Llama, LlamaError, LlamaRAMCache
from tests.safety.support import KINDS, in_child, load, same
from tests.support import models

MESSAGES = [{"role": "user", "content": "Hi"}]
FEW = {"max_tokens": 2}
INSTANCES = {
    **{kind: lambda kind=kind: load(kind) for kind in KINDS},
    **{f"{kind} vocabulary": lambda kind=kind: load(kind, vocab_only=True) for kind in ("attention", "recurrent")},
    "bare vocabulary": lambda: Llama(models.vocab("llama-spm"), vocab_only=True, embedding=True, verbosity=0),
    "embeddings": lambda: load(embedding=True, n_parallel=2),
    "encoder": lambda: Llama(models.minilm(), embedding=True, verbosity=0),
    "encoder without embeddings": lambda: Llama(models.minilm(), verbosity=0),
    "reranker": lambda: Llama(models.reranker(), embedding=True, pooling_type=LLAMA_POOLING_TYPE_RANK, verbosity=0),
    "closed": lambda: [(llm := load()).close(), llm][1],
}
CALLS = {
    "create_completion": lambda llm: llm.create_completion("Hi", logprobs=1, echo=True, **FEW),
    "create_completions": lambda llm: llm.create_completions(["Hi"], **FEW),
    "create_chat_completion": lambda llm: list(llm.create_chat_completion(MESSAGES, stream=True, **FEW)),
    "create_chat_completions": lambda llm: llm.create_chat_completions([MESSAGES], **FEW),
    "create_chat_completion_openai_v1": lambda llm: llm.create_chat_completion_openai_v1(MESSAGES, **FEW),
    "render_chat": lambda llm: llm.render_chat(MESSAGES),
    "count_tokens": lambda llm: llm.count_tokens(MESSAGES, overflow="drop_oldest"),
    "parse": lambda llm: llm.parse(MESSAGES, bool, max_tokens=8),
    "run_tools": lambda llm: llm.run_tools(MESSAGES, [], **FEW),
    "embed": lambda llm: llm.embed("Hi"),
    "create_embedding": lambda llm: llm.create_embedding(["Hi", "there"]),
    "rerank": lambda llm: llm.rerank("Hi", ["there"]),
    "hidden_states": lambda llm: [llm.hidden_states("Hi there", layer) for layer in (0, 1, -2, -1)],
    "tokenize": lambda llm: llm.tokenize(b"Hi"),
    "detokenize": lambda llm: llm.detokenize([70]),
    "eval": lambda llm: llm.eval([70, 71]),
    "generate": lambda llm: next(llm.generate([70])),
    "load_state": lambda llm: llm.load_state(llm.save_state()),
    "set_cache": lambda llm: llm.set_cache(LlamaRAMCache()),
    "sleep": lambda llm: llm.sleep(),
    "set_seed": lambda llm: llm.set_seed(1),
    "load_lora": lambda llm: llm.load_lora("a", models.tiny_lora()),
    "unload_lora": lambda llm: llm.unload_lora("a"),
}
NOT_OF_AN_INSTANCE = {"from_pretrained", "logits_to_logprobs", "longest_token_prefix", "set_verbosity"}


@pytest.mark.parametrize("kind", INSTANCES)
@in_child
def test_every_public_member(kind):
    n_answered = 0
    with INSTANCES[kind]() as llm:
        for name in [name for name in dir(Llama) if name[0] != "_" and name not in {*NOT_OF_AN_INSTANCE, "close"}] * 2:
            try:
                if name in CALLS:
                    CALLS[name](llm)
                elif inspect.isroutine(member := getattr(llm, name)):
                    member()
                n_answered += 1
            except LlamaError:
                pass
    assert n_answered > (10 if kind == "closed" else 60), n_answered


@in_child
def test_a_vocabulary_knows_the_shape_of_its_model():
    with load() as whole, load(vocab_only=True) as vocabulary:
        for name in ("n_layer", "n_head", "n_head_kv", "n_embd", "n_ctx_train", "n_vocab"):
            assert getattr(whole, name)() > 0
            same(getattr(vocabulary, name)(), getattr(whole, name)(), name)
