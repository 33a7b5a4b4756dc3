"""Let a model call Python functions until it can answer. Needs the `agent` extra.

python examples/agent_loop.py MODEL.gguf "What is 17 plus 25?"
"""

import sys

from llama_cpp import Llama, RoundLimitError


def add(a: int, b: int) -> int:
    """Add a and b."""
    print(f"add({a}, {b}) = {a + b}")
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiply a and b."""
    print(f"multiply({a}, {b}) = {a * b}")
    return a * b


model_path, question = sys.argv[1:]

with Llama(model_path, n_ctx=4096, verbose=False) as llm:
    try:
        # A small model would rather guess, so its first reply must be a call.
        messages = llm.run_tools(
            [{"role": "user", "content": question}],
            [add, multiply],
            max_rounds=3,
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=96,
        )
        answer = messages[-1]["content"]
    except RoundLimitError as error:
        response = llm.create_chat_completion(error.messages or [], temperature=0, max_tokens=96)
        answer = response["choices"][0]["message"]["content"]

print("Answer:", answer)
