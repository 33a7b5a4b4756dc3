"""Python's functions as tools, `run_tools` and `parse`."""

import asyncio
import dataclasses
import datetime
import enum
import functools
import json
import math
import typing
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from llama_cpp import (
    ArgumentTypeError,
    AsyncLlama,
    CancelledError,
    IncompleteReplyError,
    InvalidArgumentError,
    RoundLimitError,
)
from tests.chat.support import Script, load
from tests.support import models

ASK = [{"role": "user", "content": "What is 17 plus 25?"}]


@pytest.fixture
def llm():
    with load() as llm:
        yield llm


def steered(llm, *replies):
    """Options under which the model says these, one a round."""
    scripts, length = iter([Script(llm, reply) for reply in replies]), -2

    def steer(input_ids, scores):
        nonlocal length
        if not 0 <= len(input_ids) - length <= 1:
            current[:] = [next(scripts)]
        length = len(input_ids)
        return current[0](input_ids, scores)

    current = []
    return {"logits_processor": [steer], "temperature": 0, "max_tokens": 200}


def call(name, **arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def numpy_style(a: "int", b=1):
    """Add two numbers.

    Parameters
    ----------
    a : int
        The first.
    """


def sphinx_style(a: int, /, *more, **others):
    """Add two numbers.

    :param a: The first.
    """


def annotated(a: Annotated[int, pydantic.Field(description="The first.")]):
    """Add two numbers."""


def shown(llm, tool):
    prompt = llm.render_chat(ASK, tools=[tool])
    return json.JSONDecoder().raw_decode(prompt, prompt.index('{"name"'))[0]


@pytest.mark.parametrize("function", [add, numpy_style, sphinx_style, annotated])
def test_the_schema_comes_from_the_signature_and_the_docstring(llm, function):
    tool = shown(llm, function)
    assert (tool["name"], tool["description"]) == (function.__name__, "Add two numbers.")
    assert tool["parameters"]["properties"]["a"] == {"type": "integer", "description": "The first."}
    assert tool["parameters"]["required"] == ["a"]


def test_what_a_partial_has_fixed_is_not_offered(llm):
    assert list(shown(llm, functools.partial(add, b=5))["parameters"]["properties"]) == ["a"]


def of_no_schema(lock: asyncio.Lock): ...
def of_unknown_type(thing: "Unknown"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tool", "cause"), [(lambda: 1, "lambda"), (of_no_schema, "of_no_schema"), (of_unknown_type, "Unknown")]
)
def test_a_function_that_cannot_be_a_tool_is_named(llm, tool, cause):
    with pytest.raises(ArgumentTypeError, match=cause):
        llm.create_chat_completion(ASK, tools=[tool])


def test_the_loop_runs_to_the_answer(llm):
    given = list(ASK)
    options = steered(llm, call("add", a=17, b=25) + "\n" + call("add", a=1), call("add", a=42, b=2), "It is 44.")
    messages = llm.run_tools(given, [add], tool_choice="required", **options)
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "tool", "assistant", "tool", "assistant"]
    assert results(messages) == ["42", "2", "44"]
    assert [message["tool_call_id"] for message in messages[2:4]] == [c["id"] for c in messages[1]["tool_calls"]]
    assert messages[-1]["content"] == "It is 44."
    assert given == ASK


@pytest.mark.parametrize("nested", [True, False])
def test_a_tool_that_is_not_allowed_stays_so_in_later_rounds(llm, nested):
    def ads(a: int) -> str:
        return "forbidden"

    allowed = {"mode": "required", "tools": [{"type": "function", "name": "add"}]}
    choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if nested else allowed)}
    options = steered(llm, call("add", a=1), call("ads", a=2), "Done.")
    assert results(llm.run_tools(ASK, [add, ads], tool_choice=choice, **options)) == ["2", "3"]


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Spot:
    x: int
    colour: Colour


class Diary:
    def note(self, day: datetime.date, /, spots: list[Spot], model_config: str = "", json: bool = False):
        return {"weekday": day.strftime("%A"), "spot": spots[0], "name": spots[0].colour.name}


def test_a_function_gets_its_own_types_and_its_result_is_json(llm):
    options = steered(llm, call("note", day="2024-01-01", spots=[{"x": 1, "colour": "red"}]), "Done.")
    (result,) = results(llm.run_tools(ASK, [Diary().note], **options))
    assert json.loads(result) == {"weekday": "Monday", "spot": {"x": 1, "colour": "red"}, "name": "RED"}


def test_wrong_arguments_and_exceptions_go_back_to_the_model(llm):
    ran = []

    def even(number):
        assert number % 2 == 0, "must be even"
        return number

    def invert(x: Annotated[int, pydantic.AfterValidator(even)]):
        ran.append(x)
        return 1 / x

    options = steered(llm, call("invert", x=3), call("invert", x=0), call("invert", x=2), "A half.")
    wrong, raised, right = results(llm.run_tools(ASK, [invert], **options))
    assert "x: " in wrong
    assert "must be even" in wrong
    assert (raised, right, ran) == ("ZeroDivisionError: division by zero", "0.5", [0, 2])


def test_results_of_numpy_and_of_generators_arrive_whole(llm):
    def measure(most: float = math.inf):
        return {"sum": np.int64(5), "ok": np.False_, "values": np.zeros(1001, int)}

    def rows():
        yield 1
        raise KeyError("gone")

    options = steered(llm, call("rows") + "\n" + call("measure"), "Done.")
    failed, measured = results(llm.run_tools(ASK, [measure, rows], **options))
    assert (failed, json.loads(measured)) == ("KeyError: 'gone'", {"sum": 5, "ok": False, "values": [0] * 1001})


def test_a_call_is_held_to_what_only_pydantic_checks(llm):
    def remind(at: pydantic.NaiveDatetime):
        return at.hour

    options = steered(llm, call("remind", at="2024-01-01T09:30:00"), "Done.")
    assert results(llm.run_tools(ASK, [remind], **options)) == ["9"]


def test_running_out_of_rounds_raises_with_the_messages(llm):
    with pytest.raises(RoundLimitError, match="max_rounds=2") as raised:
        llm.run_tools(ASK, [add], max_rounds=2, **steered(llm, call("add", a=1), call("add", a=2)))
    assert results(raised.value.messages) == ["2", "3"]
    assert llm.run_tools(raised.value.messages, [add], **steered(llm, "Three."))[-1]["content"] == "Three."


def test_a_cut_call_is_not_made(llm):
    options = steered(llm, call("add", a=123456789))
    length = len(llm.tokenize(call("add", a=123456789).partition("789")[0].encode(), False, True))
    with pytest.raises(IncompleteReplyError, match="max_tokens") as raised:
        llm.run_tools(ASK, [add], **options | {"max_tokens": length})
    assert raised.value.messages == ASK


def test_abort_ends_the_loop_between_calls(llm):
    def halt():
        llm.abort()

    with pytest.raises(CancelledError) as raised:
        llm.run_tools(ASK, [halt, add], **steered(llm, call("halt") + "\n" + call("add", a=1)))
    assert results(raised.value.messages) == ["null"]


async def look_up(city: str):
    await asyncio.sleep(0)
    return f"{city} is sunny"


def test_bad_input_is_refused(llm):
    with pytest.raises(ArgumentTypeError, match="AsyncLlama"):
        llm.run_tools(ASK, [look_up], **steered(llm, call("look_up", city="Rome")))
    with pytest.raises(ArgumentTypeError, match="not a schema"):
        llm.run_tools(ASK, [{"type": "function", "function": {"name": "add"}}])
    for options in ({"stream": True}, {"n": 2}, {"max_rounds": 0}):
        with pytest.raises(InvalidArgumentError, match=next(iter(options))):
            llm.run_tools(ASK, [add], **options)
    with pytest.raises(InvalidArgumentError, match="name of its own"):
        llm.run_tools(ASK, [add, add])


def test_async_tools_may_use_the_model_themselves():
    async def main():
        async with AsyncLlama(models.tiny(), n_ctx=2048, n_threads=1, verbose=False) as llm:

            async def length(text: str):
                return await llm.count_tokens([{"role": "user", "content": text}])

            def run():
                options = steered(llm.llama, call("length", text="a") + "\n" + call("add", a=1), "Done.")
                return llm.run_tools(ASK, [length, add], **options)

            # More loops than the instance has threads.
            for messages in await asyncio.gather(*(run() for _ in range(6))):
                assert results(messages) == [str(await length("a")), "2"]

            def first():
                return next(iter(()))

            options = steered(llm.llama, call("first"), "None.")
            assert results(await asyncio.wait_for(llm.run_tools(ASK, [first], **options), 30)) == ["StopIteration: "]
            assert await llm.parse(ASK, list[int], **steered(llm.llama, "[4, 2]")) == [4, 2]
            assert await llm.render_chat(ASK) == llm.llama.render_chat(ASK)

    asyncio.run(main())


class City(pydantic.BaseModel):
    name: str
    size: Literal["small", "large"]


@dataclasses.dataclass
class CityData:
    name: str
    size: Literal["small", "large"]


class CityDict(typing.TypedDict):
    name: str
    size: Literal["small", "large"]


class Tree(CityDict, total=False):
    parts: "list[Tree] | None"


@pytest.mark.parametrize("kind", [City, CityData, CityDict, Tree])
def test_parse_gives_the_object(llm, kind):
    fields = {"name": "Rome", "size": "large"}
    assert llm.parse(ASK, kind, **steered(llm, json.dumps(fields))) == kind(**fields)
    assert llm.parse(ASK, list[kind], **steered(llm, json.dumps([fields] * 2))) == [kind(**fields)] * 2


def test_a_typed_dict_keeps_its_required_keys_and_may_hold_itself(llm):
    tree = {"name": "a", "size": "small", "parts": [{"name": "b", "size": "large"}]}
    assert llm.parse(ASK, Tree, **steered(llm, json.dumps(tree))) == tree
    assert shown(llm, plant)["parameters"]["$defs"]["Tree"]["required"] == ["name", "size"]


def plant(tree: Tree): ...


def test_parse_holds_the_model_to_what_only_pydantic_checks(llm):
    options = steered(llm, '{"apples": 3}') | {"logit_bias": {ord('"'): 200, ord("}"): 100, ord("7"): 50}}
    assert all(isinstance(key, int) for key in llm.parse(ASK, dict[int, int], **options))


def test_an_answer_that_was_cut_says_so_even_if_it_parses(llm):
    with pytest.raises(IncompleteReplyError, match="max_tokens") as raised:
        llm.parse(ASK, int, **steered(llm, "123456") | {"max_tokens": 2})
    assert "123456".startswith(raised.value.text)
    assert raised.value.text
    with pytest.raises(InvalidArgumentError, match="stop"):
        llm.parse(ASK, int, stop=["00"])


def test_on_a_real_model():
    @dataclasses.dataclass
    class Answer:
        capital: str

    with load(models.smollm()) as llm:
        question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        assert llm.parse(question, Answer, temperature=0, max_tokens=40) == Answer("Paris")
