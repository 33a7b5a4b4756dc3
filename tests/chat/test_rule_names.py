"""We find llama.cpp's rules for values by their names. One that we miss would leave a stand-in's schema in force."""

import re

import pytest

from tests.chat.histories import TEMPLATES
from tests.chat.support import QUESTION, load, planned
from tests.chat.test_arguments import ODD_TOOLS

NUMBER = 333444
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "enum": [NUMBER]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "description": "", "parameters": SCHEMA}} for name in "fg"]
REQUESTS = {
    "auto": {"tools": TOOLS},
    "required": {"tools": TOOLS, "tool_choice": "required"},
    "answer": {"response_format": {"type": "json_object", "schema": SCHEMA}, "reasoning_format": "auto"},
}


def reachable(grammar):
    rules = dict(line.split(" ::= ", 1) for line in grammar.split("\n") if " ::= " in line)
    names = ["root"]
    for name in names:
        bare = re.sub(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]', " ", rules.get(name, ""))
        names += sorted(set(re.findall(r"[\w-]+", bare)).difference(names))
    return "\n".join(rules.get(name, "") for name in names)


@pytest.mark.filterwarnings("ignore:The grammar does not enforce")
@pytest.mark.parametrize("template", TEMPLATES)
def test_our_rules_replace_the_stand_ins_and_no_odd_tool_fails(template):
    with load(template=template, n_ctx=8192) as llm:
        for options in REQUESTS.values():
            prompt, arguments = planned(llm, QUESTION, **options)
            rules = reachable(arguments["grammar"].text)
            assert str(NUMBER) in rules
            assert "__any_" not in rules + prompt
        assert "odd5" in planned(llm, QUESTION, tools=ODD_TOOLS)[0]
