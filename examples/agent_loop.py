"""Let a model call tools until it can answer.

python examples/agent_loop.py MODEL.gguf "What is 17 plus 25?"
"""

import json
import operator
import sys

from llama_cpp import ChatCompletionRequestMessage, ChatCompletionTool, ChatCompletionToolChoiceOption, Llama

MOST_CALLS = 3
FUNCTIONS = {"add": operator.add, "multiply": operator.mul}
NUMBER = {"type": "integer", "minimum": -999_999, "maximum": 999_999}
TWO_NUMBERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
TOOLS: list[ChatCompletionTool] = [
    {"type": "function", "function": {"name": name, "description": f"{name} a and b", "parameters": TWO_NUMBERS}}
    for name in FUNCTIONS
]

model_path, question = sys.argv[1:]
messages: list[ChatCompletionRequestMessage] = [{"role": "user", "content": question}]

with Llama(model_path, n_ctx=4096, verbose=False) as llm:
    for turn in range(MOST_CALLS + 1):
        # A small model would rather guess, so the first turn must call a tool. The last one must answer.
        tool_choice: ChatCompletionToolChoiceOption = (
            "required" if turn == 0 else "auto" if turn < MOST_CALLS else "none"
        )
        choice = llm.create_chat_completion(
            messages, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False, temperature=0, max_tokens=96
        )["choices"][0]
        messages.append(choice["message"])
        if choice["finish_reason"] != "tool_calls":
            break
        for call in choice["message"].get("tool_calls", []):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            result = FUNCTIONS[name](arguments["a"], arguments["b"])
            print(f"{name}({arguments['a']}, {arguments['b']}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})

print("Answer:", messages[-1].get("content"))
