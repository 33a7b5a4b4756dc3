"""Serves the benchmark's calls from whichever `llama_cpp` this interpreter has: one JSON line in, one out."""

import json
import sys

from llama_cpp import Llama, LlamaGrammar
from llama_cpp.llama_chat_format import MTMDChatHandler
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

setup = json.loads(sys.argv[1])
is_ours = hasattr(Llama, "create_completions")
llm = Llama(
    setup["model"],
    n_ctx=setup.get("n_ctx", 512),
    n_gpu_layers=setup.get("n_gpu_layers", 0),
    embedding=setup.get("embedding", False),
    n_parallel=setup.get("n_parallel", 1),
    # The reference needs every row of logits for both.
    logits_all=not is_ours and ("logprobs" in setup or "lookup" in setup),
    draft_model=LlamaPromptLookupDecoding() if "lookup" in setup else None,
    chat_handler=MTMDChatHandler(setup["mmproj"], verbose=False) if "mmproj" in setup else None,
    verbose=False,
    isolated=setup.get("isolated", False),
)


def complete(prompt, max_tokens, stream=False, schema=None, logprobs=None):
    grammar = schema and LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
    result = llm(prompt, max_tokens=max_tokens, temperature=0, stream=stream, grammar=grammar, logprobs=logprobs)
    if stream:
        return {"generated": sum(not chunk["choices"][0]["finish_reason"] for chunk in result)}
    return {"prompt": result["usage"]["prompt_tokens"], "generated": result["usage"]["completion_tokens"]}


def complete_many(prompts, max_tokens):
    if not is_ours:
        return sum(complete(prompt, max_tokens)["generated"] for prompt in prompts)
    results = llm.create_completions(prompts, max_tokens=max_tokens, temperature=0)
    return sum(result["usage"]["completion_tokens"] for result in results)


def evaluate(width, steps):
    for _ in range(steps):
        llm.reset()
        llm.eval([step % 256 for step in range(width)])
    return width * steps


def embed(texts):
    return len(llm.embed(texts))


def chat(messages, max_tokens):
    return llm.create_chat_completion(messages, max_tokens=max_tokens, temperature=0)["choices"][0]["message"][
        "content"
    ]


for line in sys.stdin:
    name, args, kwargs = json.loads(line)
    print(json.dumps(globals()[name](*args, **kwargs)), flush=True)
