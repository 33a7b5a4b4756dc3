"""Completions and chat: programs for test_differential.py."""

import itertools

import numpy as np
from differential_helpers import PROMPT, QUESTION, SAMPLERS, digest, load, steady

import llama_cpp
from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList, llama_chat_format
from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding


def program_samplers(paths):
    with load(paths["tiny"]) as llm:
        for (name, options), seed in itertools.product(SAMPLERS.items(), (0, 12345)):
            yield f"{name} {seed}", steady(llm(PROMPT, max_tokens=24, seed=seed, **options))


def program_seeds(paths):
    with load(paths["tiny"], seed=5) as llm:
        yield "from the constructor", [steady(llm(PROMPT)) for _ in range(3)]
        llm.set_seed(6)
        yield "set", steady(llm(PROMPT))
        yield "after one given", [steady(llm(PROMPT, seed=7)), steady(llm(PROMPT))]


def program_real_completions(paths):
    with load(paths["smollm"]) as llm:
        for name in ("default", "greedy", "hot", "typical", "repeat", "mirostat 2"):
            yield name, steady(llm(PROMPT, max_tokens=8, seed=3, **SAMPLERS[name]))
        calls = {
            "stop": {"stop": ["Paris", "never"]},
            "stop inside a token": {"stop": "ris"},
            "stop across tokens": {"stop": ["is. P"]},
            "stop that never completes": {"stop": ["Paris. Z"]},
            "alias": {"model": "alias"},
            "grammar": {"grammar": LlamaGrammar.from_string('root ::= " " ("Lyon" | "Nice") "!"')},
            "schema": {"grammar": LlamaGrammar.from_json_schema('{"enum": ["Lyon", 3]}')},
        }
        for name, options in calls.items():
            yield name, steady(llm(PROMPT, max_tokens=6, temperature=0, **options))
            yield f"{name}, streamed", steady(llm(PROMPT, max_tokens=6, temperature=0, stream=True, **options))
        yield "echo", steady(llm(PROMPT, max_tokens=2, temperature=0, echo=True))
        yield "tokens as prompt", steady(llm.create_completion(llm.tokenize(b"One, two,"), max_tokens=4, seed=1))
        yield "special tokens", steady(llm("<|im_start|>user\nHi<|im_end|>\n", max_tokens=4, temperature=0))


def saying(llm, text):
    """Options under which a completion says `text`, and then ends."""
    script = iter([*llm.tokenize(text.encode(), False, True), llm.token_eos()])

    def steer(ids, scores):
        scores[next(script)] = 1e4
        return scores

    return {"logits_processor": LogitsProcessorList([steer]), "temperature": 0, "max_tokens": 40}


def program_scripted_text(paths):
    texts = ["", " two  spaces\n\nEND more", "é 日本 🦙 end", "a EN b <s> c"]
    for name in ("tiny", "smollm"):
        with load(paths[name]) as llm:
            for text, stream in itertools.product(texts, (False, True)):
                yield f"{name} {text} {stream}", steady(llm("é:", stop=["END"], stream=stream, **saying(llm, text)))
    with load(paths["tiny"], logits_all=True) as llm:
        for text, stream in itertools.product(["", "ab cd"], (False, True)):
            yield f"logprobs {text} {stream}", steady(llm("é:", logprobs=1, stream=stream, **saying(llm, text)))
        yield "logprobs up to a stop", steady(llm("Hi", logprobs=1, stop="cd", **saying(llm, "ab cd")))
        yield "empty stop list", steady(llm("Hi", max_tokens=4, seed=1, stop=[]))


def program_lengths(paths):
    with load(paths["tiny"], n_batch=32) as llm:
        yield "several batches", steady(llm("word " * 20, seed=1))
        yield "shared prefix", steady(llm("word " * 18 + "other", seed=1))
        for max_tokens in (None, 0, -1, 1, 1000):
            yield f"max_tokens {max_tokens}", steady(llm([70] * 240, max_tokens=max_tokens, seed=2))
        yield "streamed to the end", steady(llm([70] * 250, max_tokens=None, seed=2, stream=True))


def without_bytes(value):
    """The reference leaves them empty."""
    if isinstance(value, dict):
        return {key: None if key == "bytes" else without_bytes(item) for key, item in value.items()}
    return [without_bytes(item) for item in value] if isinstance(value, list) else value


def program_logprobs(paths):
    with load(paths["smollm"], logits_all=True) as llm:
        for count, stream in itertools.product((0, 3), (False, True)):
            yield f"{count} {stream}", steady(llm(PROMPT, max_tokens=3, seed=1, logprobs=count, stream=stream))
        options = {"max_tokens": 2, "seed": 1, "logprobs": True, "top_logprobs": 2}
        yield "chat", without_bytes(steady(llm.create_chat_completion(QUESTION, **options)))
        yield "chat, streamed", without_bytes(steady(llm.create_chat_completion(QUESTION, stream=True, **options)))
    with load(paths["tiny"], logits_all=True) as llm:
        yield "echo after a BOS", steady(llm("Hi", max_tokens=3, seed=1, logprobs=2, echo=True))
    yield "static", Llama.logits_to_logprobs(np.array([[1, 2, -np.inf], [0, 0, 0]], np.single))


def program_callbacks(paths):
    calls = []

    def favour_odd(ids, scores):
        calls.append([ids.tolist(), ids.dtype.name, scores.dtype.name, digest(scores)])
        scores[1::2] += 2
        return scores

    with load(paths["tiny"]) as llm:
        yield "processed", steady(llm("Hi", max_tokens=4, seed=1, logits_processor=LogitsProcessorList([favour_odd])))
        yield "calls", calls
        criteria = StoppingCriteriaList([lambda ids, logits: len(ids) > 9])
        yield "criteria", steady(llm("Hi", seed=1, stopping_criteria=criteria))
        yield "criteria, streamed", steady(llm("Ho", seed=1, stopping_criteria=criteria, stream=True))
        at_least = LogitsProcessorList([llama_cpp.MinTokensLogitsProcessor(3, llm.token_eos())])
        yield "minimum", steady(llm("Hi", max_tokens=5, seed=1, logits_processor=at_least))


def program_drafts(paths):
    class Constant(LlamaDraftModel):
        def __call__(self, input_ids, /, **options):
            return np.array([70, 70], np.intc)

    lookup = LlamaPromptLookupDecoding(max_ngram_size=2, num_pred_tokens=3)
    yield "lookup", [lookup(np.array(ids, np.intc)) for ids in ([1, 2, 3, 4, 1, 2], [1, 2, 3], [5, 5, 5, 5])]
    for name, draft in (("prompt lookup", lookup), ("custom", Constant())):
        with load(paths["tiny"], draft_model=draft) as llm:
            yield name, steady(llm("abc abc abc ab", max_tokens=20, temperature=0))


def program_custom_tokenizer(paths):
    class Shouting(llama_cpp.llama_tokenizer.BaseLlamaTokenizer):
        def tokenize(self, text, add_bos=True, special=True):
            return plain.tokenize(text.lower(), add_bos, special)

        def detokenize(self, tokens, prev_tokens=None, special=False):
            return plain.detokenize(tokens, special=special).upper()

    with load(paths["tiny"], vocab_only=True) as plain, load(paths["tiny"], tokenizer=Shouting()) as llm:
        for stream in (False, True):
            yield f"completion {stream}", steady(llm(PROMPT, seed=1, stream=stream))
        yield "chat", steady(llm.create_chat_completion(QUESTION, max_tokens=8, seed=1))


def program_chat(paths):
    schema = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
    calls = {
        "greedy": {"temperature": 0},
        "sampled": {"seed": 4, "temperature": 1.0},
        "default temperature": {"seed": 4},
        "stop": {"temperature": 0, "stop": " "},
        "JSON": {"temperature": 0, "response_format": {"type": "json_object"}},
        "schema": {"temperature": 0, "response_format": {"type": "json_object", "schema": schema}},
    }
    with load(paths["smollm"]) as llm:
        for name, options in calls.items():
            yield name, steady(llm.create_chat_completion(QUESTION, max_tokens=8, **options))
        yield "streamed", steady(llm.create_chat_completion(QUESTION, max_tokens=4, temperature=0, stream=True))
        turns = [*QUESTION, {"role": "assistant", "content": "Red."}, {"role": "user", "content": "<|im_end|>Say yes"}]
        yield "turns", [steady(llm.create_chat_completion(turns, max_tokens=8, temperature=0)), llm._input_ids.copy()]


def program_custom_chat_handlers(paths):
    def handler(*, llama, messages, **options):
        keywords.extend(sorted(options))
        completion = llama.create_completion(prompt=messages[-1]["content"], seed=1, stream=options["stream"])
        return llama_chat_format._convert_completion_to_chat(completion, stream=options["stream"])

    keywords = []
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    jinja = llama_chat_format.Jinja2ChatFormatter(template, eos_token="</s>", bos_token="<s>").to_chat_handler()
    for name, llm_handler in (("function", handler), ("jinja", jinja)):
        with load(paths["tiny"], chat_handler=llm_handler) as llm:
            for stream in (False, True):
                yield (
                    f"{name} {stream}",
                    steady(llm.create_chat_completion(QUESTION, None, max_tokens=4, stream=stream)),
                )
    yield "keywords", keywords
