"""Each rewrite against jsonschema: the same values are accepted, and whatever is generated is valid."""

import itertools
import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest
from schema_support import Judge, repeats_a_key

from hf_ext import Grammar, GrammarError

KEYS = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, 0, 1, 2, 3, -2, 6, 1.5, -0.5, "", "a", "b", "ab", "ba", "abc", 'a"']
DRAFTS = {4: "http://json-schema.org/draft-04/schema#", 7: "http://json-schema.org/draft-07/schema#"}
DRAFTS[2019] = "https://json-schema.org/draft/2019-09/schema"


def value(rng, depth=2):
    kind = rng.random()
    if depth == 0 or kind < 0.35:
        return rng.choice(SCALARS)
    if kind < 0.6:
        return [value(rng, depth - 1 if rng.random() < 0.3 else 0) for _ in range(rng.randrange(4))]
    return {key: value(rng, depth - 1 if rng.random() < 0.3 else 0) for key in keys(rng, 0)}


def keys(rng, least=1):
    return rng.sample(KEYS, rng.randint(least, 3))


def one(name):
    return lambda rng, sub: {name: sub()}


def several(name):
    return lambda rng, sub: {name: [sub() for _ in range(rng.randint(2, 3))]}


def among(names, values):
    return lambda rng, sub: {rng.choice(names.split()): rng.choice(values)}


PLAIN = {
    "type": among(
        "type", ["string", "integer", "number", "object", "array", ["null", "boolean"], ["string", "object"]]
    ),
    "enum": lambda rng, sub: {"enum": [value(rng, 1) for _ in range(4)]},
    "bounds": among("minimum maximum exclusiveMinimum exclusiveMaximum", [0, 1, 1.5, -1, 3]),
    "sizes": among("minLength maxLength minItems maxItems", [0, 1, 2]),
    "property counts": among("minProperties maxProperties", [0, 1, 2]),
    "pattern": among("pattern", ["^a", "b$", "a", "^(?!ab)", "^[ab]*$"]),
    "required": lambda rng, sub: {"required": keys(rng)[:2]},
    "properties": lambda rng, sub: {"properties": {key: sub() for key in keys(rng)}},
    "items": one("items"),
    "additionalProperties": one("additionalProperties"),
}
REWRITES = {
    **PLAIN,
    **{name: one(name) for name in ("not", "propertyNames", "unevaluatedProperties", "unevaluatedItems")},
    **{name: several(name) for name in ("allOf", "anyOf", "oneOf", "prefixItems")},
    "const": lambda rng, sub: {"const": value(rng)},
    "multipleOf": among("multipleOf", [1, 2, 3, 0.5]),
    "if": lambda rng, sub: {"if": sub(), **{name: sub() for name in rng.sample(["then", "else"], rng.randint(1, 2))}},
    "dependentRequired": lambda rng, sub: {"dependentRequired": {key: keys(rng)[:2] for key in keys(rng)}},
    "declared dependencies": lambda rng, sub: {
        "properties": dict.fromkeys(rng.sample(KEYS, 4), True),
        "dependentRequired": {key: keys(rng)[:2] for key in keys(rng)},
    },
    "dependentSchemas": lambda rng, sub: {"dependentSchemas": {rng.choice(KEYS): sub()}},
    "patternProperties": lambda rng, sub: {"patternProperties": {p: sub() for p in rng.sample(["^a", "b", "^c$"], 2)}},
    "contains": lambda rng, sub: {"contains": sub(), **among("minContains maxContains title", [0, 1, 2])(rng, sub)},
    "uniqueItems": lambda rng, sub: {"uniqueItems": True, "items": {"enum": rng.sample(SCALARS, 8)}},
    "free uniqueItems": lambda rng, sub: {"uniqueItems": True, **among("minItems maxItems", [0, 2, 3])(rng, sub)},
    "recursion": lambda rng, sub: {
        "properties": {"a": rng.choice([{"$ref": "#"}, {"not": {"$ref": "#"}}])},
        "minProperties": 0,  # typed properties alone would be read as an object, unlike in jsonschema
    },
}
OLDER = {
    "dependencies": (7, lambda rng, sub: {"dependencies": {"a": keys(rng), "b": sub()}}),
    "items list": (2019, lambda rng, sub: {"items": [sub(), sub()], "additionalItems": sub()}),
    "exclusive flags": (4, lambda rng, sub: {"minimum": 1, "exclusiveMinimum": rng.random() < 0.5, "const": 1}),
    "ref siblings": (7, lambda rng, sub: {"$ref": "#/definitions/d"}),
    "ref siblings apply": (2019, lambda rng, sub: {"$ref": "#/definitions/d"}),
}


def schema(rng, makers, depth, focus=None):
    if focus is None and rng.random() < 0.1:
        return rng.random() < 0.5
    made = {}
    chosen = rng.sample(list((makers if depth > 0 else PLAIN).values()), rng.randint(1, 2))
    for make in [*chosen, *filter(None, [focus])]:
        made |= make(rng, lambda: schema(rng, makers, depth - 1) if depth > -1 else {"type": "integer"})
    return made


def spellings(instance):
    """The instance with its keys in every order."""
    if isinstance(instance, list):
        return [list(items) for items in itertools.product(*map(spellings, instance))]
    if not isinstance(instance, dict):
        return [instance]
    return [
        dict(zip(order, values, strict=True))
        for order in itertools.permutations(instance)
        for values in itertools.product(*(spellings(instance[key]) for key in order))
    ]


def agree(document, rng):
    """Returns whether the schema was enforced exactly."""
    key_order = rng.choice(["declared", "any"])
    oracle = jsonschema.validators.validator_for(document)(document)
    instances = [*SCALARS, *(value(rng) for _ in range(30))]
    try:
        grammar = Grammar.json(document, key_order=key_order, strict=False)
    except GrammarError as error:
        assert "unsatisfiable" in str(error), document
        assert not any(map(oracle.is_valid, instances)), document
        return True
    judge = Judge(grammar)
    for instance in instances:
        valid = oracle.is_valid(instance)
        assert parses(grammar, json.dumps(instance)) == valid, (document, instance)
        if valid or not grammar.unenforced:
            verdicts = [*map(judge.value, spellings(instance))]
            assert any(verdicts) == valid, (document, instance)
            assert all(verdicts) == valid or key_order == "declared", (document, instance)
    for text in filter(None, (judge.walk(rng, 80) for _ in range(3))):
        assert not repeats_a_key(text), (document, text)
        if not grammar.unenforced:
            assert oracle.is_valid(json.loads(text)), (document, text)
    return not grammar.unenforced


def parses(grammar, text):
    try:
        grammar._schema.parse(text)
    except ValueError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("name", REWRITES)
def test_a_keyword_and_its_negation_mean_what_jsonschema_says(name, rounds=6, seed=""):
    rng = random.Random(name + seed)
    exact = 0
    for _ in range(rounds):
        document = schema(rng, REWRITES, 1, REWRITES[name])
        exact += agree(document, rng)
        agree({"not": document}, rng)
    assert exact >= rounds / 2, "too few schemas were enforced for the comparison to mean much"


@pytest.mark.parametrize("name", OLDER)
def test_older_drafts(name):
    draft, make = OLDER[name]
    rng = random.Random(name)
    exact = 0
    for _ in range(12):
        document = schema(rng, PLAIN, 0, make) if draft > 4 else make(rng, None)
        exact += agree({"$schema": DRAFTS[draft], "definitions": {"d": schema(rng, PLAIN, 0)}, **document}, rng)
    assert exact >= 6, "too few schemas were enforced for the comparison to mean much"


def expression(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.3:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            return f"{opener}{expression(rng, depth - 1)})" + ("" if opener[-1] in "=!" else rng.choice(["", "?", "*"]))
        if rng.random() < 0.2:
            return rng.choice(["^", "$", "^", "$", r"\b", "(?<!a)"])
        char = rng.choice(["a", "b", ".", "[^a]", '["b]', r"\\", r"\w", r"\t"])
        return char + rng.choice(["", "", "*", "+?", "{2}", "{0,2}"])

    return "|".join("".join(atom() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


@pytest.mark.slow
def test_patterns_match_as_python_does(rounds=150):
    rng = random.Random(0)
    texts = ["".join(chars) for size in range(4) for chars in itertools.product('ab"\\\t', repeat=size)]
    exact = 0
    for source in ["^((?!ab).)*$", "^(a+(b|$))+", *(expression(rng) for _ in range(rounds))]:
        grammar = Grammar.json({"pattern": source}, strict=False)
        if not grammar.unenforced:
            exact += 1
            judge = Judge(grammar)
            assert [*filter(judge.value, texts)] == [*filter(re.compile(source).search, texts)], source
    assert exact > 0.85 * rounds


@pytest.mark.parametrize(
    ("step", "off"), [(None, 3), (None, 1.5), (None, 0.0001), (1, 7), (2, 3), (0.5, 2), (0.01, 0.25)]
)
def test_numbers_that_are_not_multiples(step, off):
    document = {"type": "number", "minimum": -30, "not": {"multipleOf": off}} | ({"multipleOf": step} if step else {})
    grammar, rng = Grammar.json(document), random.Random(0)
    judge = Judge(grammar)
    texts = ["0.00005", "0.0075", "3.141592653589793", "1e-07", "4.50", "21.0", "-31", "123456789", "1000000007"]
    for text in [*texts, *map(str, range(-8, 22)), *(str(n / 4) for n in range(-9, 30))]:
        number = Decimal(text)
        valid = number >= -30 and number % Decimal(str(off)) != 0 and number % Decimal(str(step or number)) == 0
        assert judge.text(text) == valid, text
    assert not judge.text("2.99999999999999999999")  # it is read as 3.0
    for text in filter(None, (judge.walk(rng) for _ in range(15))):
        grammar._schema.parse(text)


def test_number_bounds_hold_after_rounding(rounds=120):
    rng = random.Random(0)
    edges = [
        0,
        1,
        -1,
        7,
        10,
        99,
        100,
        255,
        -128,
        0.1,
        0.25,
        -0.05,
        1.005,
        12.5,
        12.5625,
        1e-7,
        2**63 - 1,
        -(2**63),
        1e30,
    ]
    probes = [*edges, *(edge + nudge for edge in edges for nudge in (-1, 1, 0.001, -0.5, 0.0)), 3e-12, -4e20]
    for _ in range(rounds):
        low, high = sorted(rng.sample(edges, 2))
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        document = {"type": ["null", rng.choice(["number", "integer"])], **dict(rng.sample(bounds, rng.randint(1, 2)))}
        oracle, judge = jsonschema.Draft202012Validator(document), Judge(Grammar.json(document))
        for probe in probes:
            if isinstance(probe, int) or (probe % 1 or "number" in document["type"]):
                text = repr(probe) if isinstance(probe, int) else f"{Decimal(repr(probe)):f}"
                text += ".0" * (isinstance(probe, float) and "." not in text)
                assert judge.text(text) == oracle.is_valid(probe), (document, text)
        close = [f"{Decimal(repr(edge)):.25f}{tail}" for edge in (low, high) for tail in "01"]
        for text in [*filter(judge.text, close), *filter(None, (judge.walk(rng) for _ in range(5)))]:
            assert oracle.is_valid(json.loads(text)), (document, text)


@pytest.mark.parametrize("step", ["0.01", "0.05", "0.25", "1", "2.5", "7", "60", "3600000"])
@pytest.mark.parametrize("bounds", [{}, {"minimum": 0}, {"exclusiveMinimum": -5, "maximum": 120}])
def test_multiples_are_exact(step, bounds):
    grammar = Grammar.json({"type": "number", "multipleOf": json.loads(step), **bounds})
    judge, rng = Judge(grammar), random.Random(0)
    for text in ["0", "0.07", "0.5", "0.75", "1", "2.5", "7", "7.5", "14", "14.0", "60", "120", "0.001", "3.14"]:
        assert judge.text(text) == (Decimal(text) % Decimal(step) == 0), text
    for text in filter(None, (judge.walk(rng) for _ in range(20))):
        grammar._schema.parse(text)
