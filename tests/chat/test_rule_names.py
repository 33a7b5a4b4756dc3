"""template_grammar.py finds llama.cpp's rules for JSON by their names. One that it misses stays in force silently."""

import json
import re
from contextlib import suppress

import pytest

from llama_cpp import ChatTemplateError, Llama
from llama_cpp._chat.tools import template_grammar
from llama_cpp._native.chat import template_for
from tests.support import models

# llama.cpp gets a schema with one number and we another, so the grammar shows whose rules it uses.
THEIRS, OURS = "111222", "333444"


def holding(number):
    return {"type": "object", "properties": {"a": {"type": "integer", "enum": [int(number)]}}, "required": ["a"]}


def reachable(grammar):
    rules = dict(line.split(" ::= ", 1) for line in grammar.split("\n") if " ::= " in line)
    names = ["root"]
    for name in names:
        bare = re.sub(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]', " ", rules.get(name, ""))
        names += sorted(set(re.findall(r"[\w-]+", bare)).difference(names))
    return "\n".join(rules.get(name, "") for name in names)


@pytest.mark.parametrize("purpose", ["calls", "answer"])
def test_our_rules_replace_llama_cpp_s_under_every_template(purpose):
    tools = [
        {"type": "function", "function": {"name": n, "description": "", "parameters": holding(THEIRS)}} for n in "fg"
    ]
    request = {"messages": [{"role": "user", "content": "Hi"}], "eos": "</s>", "variables": {}, "prefill": False}
    request |= {"add_generation_prompt": True, "enable_thinking": True, "parallel_tool_calls": True}
    if purpose == "calls":
        request |= {"tools": tools, "tool_choice": "required", "schema": None}
    else:
        request |= {"tools": [], "tool_choice": "none", "schema": holding(THEIRS)}

    replaced, missed = [], []
    with Llama(models.tiny(), vocab_only=True, verbose=False) as llm:
        for path in sorted((models.LLAMA_CPP_MODELS / "templates").glob("*.jinja")):
            grammar = ""
            if template := template_for(llm._engine.model, path.read_text(encoding="utf-8"), "<s>"):
                with suppress(ChatTemplateError):
                    grammar = template.apply(json.dumps(request).encode()).grammar
            if THEIRS not in reachable(grammar):
                continue
            if purpose == "calls":
                rules = reachable(template_grammar.for_calls(grammar, [holding(OURS)] * 2))
            else:
                rules = reachable(template_grammar.for_answer(grammar, holding(OURS)))
            (replaced if OURS in rules and THEIRS not in rules else missed).append(path.stem)
    assert missed == []
    assert len(replaced) >= 50
