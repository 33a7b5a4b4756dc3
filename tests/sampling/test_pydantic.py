"""Whatever the grammar of a Pydantic model allows, Pydantic accepts; and what Pydantic writes can be said."""

import datetime as dt
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic as p
import pytest
from typing_extensions import TypedDict

from llama_cpp._chat.request import gbnf_of, schema_of
from llama_cpp.llama_grammar import json_schema_to_gbnf
from tests.sampling.tools import accepts, ramble


class Cat(p.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(p.BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: set[str] = set()


class Tree(p.BaseModel):
    left: "Tree | None" = None
    size: int = p.Field(alias="the size", ge=0)


class Point(NamedTuple):
    x: float
    y: float = 0


class Box(TypedDict, total=False):
    width: p.PositiveFloat


Pet = Annotated[Cat | Dog, p.Field(discriminator="kind")]
Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "grün"})
Level = enum.IntEnum("Level", "LOW HIGH")
# Each type, with a value that Pydantic writes.
KEYS = [
    (str, "ü"), (int, -(2**70)), (float, 1.5), (bool, True), (Colour, Colour.GREEN), (Level, Level.HIGH),
    (p.conint(ge=3, lt=40), 39), (p.constr(pattern="^[a-z]{2}$"), "de"), (uuid.UUID, uuid.UUID(int=7)),
    (dt.date, dt.date(2024, 2, 29)), (Literal["a", "b"], "b"), (Decimal, Decimal("1299.50")),
]  # fmt: skip
SCALARS = [
    *KEYS, (float, 1e-7), (p.confloat(gt=0, le=1), 0.1 + 0.2), (p.conint(multiple_of=5), -1290384756102938475),
    (p.conint(multiple_of=7, ge=10, le=500), 497), (p.confloat(multiple_of=0.25, ge=0, le=100), 99.75),
    (p.condecimal(max_digits=6, decimal_places=2), Decimal("-9999.99")), (p.condecimal(max_digits=3), Decimal("0.125")),
    (p.condecimal(gt=0, le=Decimal("2.5")), Decimal("2.5")), (p.condecimal(decimal_places=1, ge=0), Decimal("3.5")),
    (dt.timedelta, dt.timedelta(days=-400, seconds=90.5)), (dt.time, dt.time(12, 30)),
    (p.NaiveDatetime, dt.datetime(2024, 1, 2, 3, 4, 5, 678901)), (dt.datetime, dt.datetime(2024, 1, 2)),
    (p.AwareDatetime, dt.datetime(2024, 1, 2, tzinfo=dt.timezone.utc)),
    (p.UUID4, uuid.UUID(int=7, version=4)), (p.HttpUrl, "https://example.com:8080/a?b=c"), (p.AnyUrl, "mailto:a@b.c"),
    (ipaddress.IPv4Address, "10.0.0.1"), (ipaddress.IPv6Address, "fe80::1"), (p.IPvAnyAddress, "::ffff:1.2.3.4"),
    (ipaddress.IPv4Interface, "10.0.0.1/8"), (Path, "/a b"), (p.conbytes(max_length=3), b"abc"), (complex, 1 - 2.5j),
    (p.constr(pattern=r"^\w+ \S$"), "José 😀"), (p.constr(pattern="(?i)^[a-cé]x$"), "ÉX"),
    (Fraction, Fraction(1, 3)), (p.constr(min_length=2, max_length=5, pattern=r"^\p{Lu}\p{Ll}*[0-9]*$"), "Éa1"),
]  # fmt: skip
LEAVES = [
    *SCALARS, (Pet, Dog(tricks={"sit"})), (Tree, {"the size": 1, "left": {"the size": 0}}), (Point, (1, 2)),
    (Box, {"width": 2}), (Any, [{"a": None}]), (p.conset(Colour, min_length=2), set(Colour)),
]  # fmt: skip


def draw(choose, depth=0):
    shape = choose.randrange(8) if depth < 2 else None
    if shape == 0:
        kind, value = choose.choice(SCALARS)
        return (set[kind], [value]) if kind not in (p.HttpUrl, p.AnyUrl) else (kind, value)
    if shape not in range(1, 6):
        return choose.choice(LEAVES)
    kind, value = draw(choose, depth + 1)
    if shape == 1:
        keys, key = choose.choice(KEYS)
        return dict[keys, kind], {key: value}
    if shape == 2:
        return p.conlist(kind, min_length=1, max_length=3), [value, value]
    if shape == 3:
        return tuple[kind, int], (value, 1)
    return (kind | None, value) if shape == 4 else draw_model(choose, depth + 1)


def draw_model(choose, depth=0):
    drawn = {f"f{index}": draw(choose, depth) for index in range(choose.randint(1, 3))}
    fields = {name: (kind, choose.choice([..., ..., None])) for name, (kind, _) in drawn.items()}
    config = p.ConfigDict(extra=choose.choice(["ignore", "forbid"]))
    return p.create_model("Drawn", __config__=config, **fields), {name: value for name, (_, value) in drawn.items()}


def check(model, cls, example, walks):
    grammar = gbnf_of(schema_of(cls))
    written = cls.model_validate(example).model_dump_json(by_alias=True)
    assert accepts(model, grammar, written), written
    texts = [text for text, ended in (ramble(model, grammar, seed, 1500) for seed in range(walks)) if ended]
    for text in texts:
        cls.model_validate_json(text)
    assert texts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "value"), LEAVES, ids=range(len(LEAVES)))
def test_each_type(model, kind, value):
    check(model, p.create_model("One", value=(kind, ...)), {"value": value}, 12)


@pytest.mark.parametrize("seed", range(30))
def test_drawn_models(model, seed):
    check(model, *draw_model(random.Random(seed)), 4)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Pet, {"lives": 9, "kind": "cat"}, {"lives": 9}),
        (Decimal, "1299.50", "$1,299.50"),
        (dict[int, int], {"3": 3}, {"apples": 3}),
        (dt.timedelta, "PT90S", "90 seconds"),
        (p.NaiveDatetime, "2024-01-02T03:04:05", "2024-01-02T03:04:05Z"),
        (p.conint(multiple_of=5), 15, 12),
        (set[str], ["a", "ab"], ["a", "a"]),
    ],
    ids=range(7),
)
def test_what_a_model_might_mean(model, kind, good, bad):
    grammar = gbnf_of(schema_of(p.create_model("One", value=(kind, ...))))
    assert accepts(model, grammar, json.dumps({"value": good}))
    assert not accepts(model, grammar, json.dumps({"value": bad}))


def test_the_tag_is_also_required_by_pydantics_own_schema(model):
    grammar = json_schema_to_gbnf(p.TypeAdapter(Pet).json_schema())
    assert accepts(model, grammar, '{"kind": "cat"}')
    assert not accepts(model, grammar, '{"lives": 9}')


def test_bounds_on_a_date_are_a_warning():
    with pytest.warns(UserWarning, match="formatMaximum"):
        gbnf_of(schema_of(p.create_model("One", born=(p.PastDate, ...))))
