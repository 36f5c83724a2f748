"""Python types as grammars: whatever is generated becomes an instance."""

import dataclasses
import datetime
import enum
import itertools
import random
import re
import uuid
from decimal import Decimal
from typing import Annotated, Literal, NotRequired

import pydantic
import pytest
from pydantic import BaseModel, Field
from schema_support import Judge
from typing_extensions import TypedDict

from hf_ext import Grammar, GrammarError


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    label: Colour = Field(alias="Label")
    children: list["Tree"] = []


class Open(BaseModel, extra="allow"):
    name: bool


@dataclasses.dataclass
class Point:
    y: int
    x: float = 0.0


class Movie(TypedDict):
    seen: datetime.date
    place: NotRequired[Point]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
TYPES = [
    (Tree, Tree),
    (Open, Open),
    (Point, Point),
    (Movie, dict),
    (Pet, Cat | Dog),
    (Cat | None, Cat | None),
    (Literal["a", 1, None], str | int | None),
    (Colour, Colour),
    (list[Level], list),
    (tuple[bool, Colour], tuple),
    (set[int], set),
    (dict[int, bool], dict),
    (dict[Level, bool], dict),
    (dict[Annotated[str, Field(pattern="^a$")], bool], dict),
    (pydantic.RootModel[list[bool]], pydantic.RootModel),
    (Decimal, Decimal),
    (pydantic.condecimal(max_digits=5, decimal_places=2), Decimal),
    (pydantic.condecimal(max_digits=3), Decimal),
    (pydantic.condecimal(gt=0, decimal_places=2), Decimal),
    (datetime.date, datetime.date),
    (datetime.datetime, datetime.datetime),
    (pydantic.NaiveDatetime, datetime.datetime),
    (datetime.time, datetime.time),
    (datetime.timedelta, datetime.timedelta),
    (pydantic.UUID4, uuid.UUID),
    (pydantic.HttpUrl, pydantic.HttpUrl),
]


@pytest.mark.parametrize(("python_type", "instance_of"), TYPES, ids=lambda value: repr(value)[-40:])
def test_random_output_becomes_an_instance(python_type, instance_of):
    grammar, rng = Grammar.json(python_type), random.Random(0)
    judge = Judge(grammar)
    texts = [text for _ in range(25) if (text := judge.walk(rng))]
    assert len(texts) > 12
    assert grammar.unenforced == []
    for text in texts:
        assert isinstance(grammar._schema.parse(text), instance_of), text


RUST = [r"^[\w ]+$", "^[[:alpha:]]+$", r"^\d$", "^.$", "(?s)^a.$", "(?i)^k[é]", "^[a-z&&[^a]]$", r"^\pL\s?$", r"\ba\b"]
RUST += ["(?m)^a$", "(?x) ^ a {2} # twice", "^(?i:a)a$", r"^\x{e9}|^[]a]$", r"(?-u)^\w$", r"\<a"]
PYTHON = [r"^\w+$", r"^a{,1}\Z", "^((?!a ).)*$", r"^(?=.*\d)[^\W_]+$", "(?a)^\\w$", r"(?<!a)é", "^a{$|^.$"]


@pytest.mark.parametrize("pattern", [*RUST, *map(re.compile, PYTHON), re.compile("^k.$", re.I | re.S)], ids=repr)
def test_a_pattern_means_what_it_does_to_pydantic(pattern):
    python_type = Annotated[str, Field(pattern=pattern)]
    judge, oracle = Judge(Grammar.json(python_type)), pydantic.TypeAdapter(python_type).validator.isinstance_python
    texts = ["".join(chars) for size in range(3) for chars in itertools.product("aAb\u212aé٣ \n\r]", repeat=size)]
    texts += ["São Paulo", "a\n\n", "b\na\n", "ba ", "aa\n"]
    assert [*filter(judge.value, texts)] == [*filter(oracle, texts)] != []


def test_the_engine_is_the_models_own_and_a_plain_schema_stays_ecma():
    class Word(BaseModel, regex_engine="python-re"):
        counts: dict[Annotated[str, Field(pattern=r"^(?!x)\w$")], bool]

    judge = Judge(Grammar.json(Word))
    assert [key for key in "éx-" if judge.value({"counts": {key: True}})] == ["é"]
    assert not Judge(Grammar.json({"pattern": r"^\w$"})).value("é")


def test_fields_come_in_their_order_under_their_alias():
    assert Judge(Grammar.json(Point)).text('{"y": 1, "x": 2.5}')
    tree = Grammar.json(Tree)
    assert not Judge(tree).text('{"label": "red"}')
    parsed = tree._schema.parse('{"Label": "red", "children": [{"Label": "grün"}]}')
    assert parsed.children[0].label is Colour.GREEN


@pytest.mark.parametrize(
    ("python_type", "fields", "allowed"),
    [(Dog, {}, False), (Point, {"y": 1}, False), (Movie, {"seen": "2024-02-29"}, False), (Open, {"name": True}, True)],
)
def test_other_keys_only_where_the_type_asks(python_type, fields, allowed):
    judge = Judge(Grammar.json(python_type))
    assert judge.value(fields)
    assert judge.value({**fields, "other": 1}) == allowed


@pytest.mark.parametrize("error", [ValueError("too small"), KeyError("too small")])
def test_any_failure_of_a_validator_is_a_value_error(error):
    def refuse(value):
        raise error

    with pytest.raises(ValueError, match="too small"):
        Grammar.json(Annotated[int, pydantic.AfterValidator(refuse)])._schema.parse("1")


def test_types_are_cached_but_never_confused():
    def made():
        return pydantic.create_model("Same", x=int)

    first, second = made(), made()
    assert Grammar.json(first)._schema is Grammar.json(first)._schema
    assert type(Grammar.json(second)._schema.parse('{"x": 1}')) is second


def test_what_is_no_type_is_refused():
    class Plain:
        pass

    with pytest.raises(GrammarError, match="no JSON schema"):
        Grammar.json(Plain)
    for instance in (Dog(), '{"type": "string"}', 3, [{}]):
        with pytest.raises(TypeError, match="schema"):
            Grammar.json(instance)
