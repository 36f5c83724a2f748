"""Bad schemas and grammars get a clear error when they are built. Large good ones compile."""

import functools
import json

import pytest
from schema_support import Judge

from hf_ext import Grammar, GrammarError
from hf_ext.grammar import matchers, tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.tree import Name


def nested(times, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(times), {})


def linked(length, link):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


CIRCULAR = {}
CIRCULAR["items"] = CIRCULAR
BAD_SCHEMAS = [
    ({"type": "text"}, "#/type must be"),
    ({"properties": {"a": {"required": True}}}, "#/properties/a/required must be"),
    ({"items": 3}, "#/items must be a schema"),
    ({"minLength": -1}, "#/minLength must be"),
    ({"multipleOf": 0}, "#/multipleOf must be"),
    ({"anyOf": []}, "at least one"),
    ({"pattern": "(a"}, "#/pattern is not a usable"),
    ({"pattern": r"(a)\2"}, "#/pattern is not a usable"),
    ({"pattern": "(" * 5000}, "nested too deeply"),
    ({"pattern": "((a{999}){999}){999}"}, "limit of 100,000"),
    ({"maximum": float("nan")}, "not JSON"),
    ({"properties": {"a": int}}, "not JSON"),
    ({"const": "\ud800"}, "does not compile"),
    (False, "unsatisfiable"),
    ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "unsatisfiable"),
    ({"type": "string", "pattern": "^a{3}$", "maxLength": 2}, "unsatisfiable"),
    ({"type": "object", "required": ["a"], "properties": {"a": {"enum": []}}}, "unsatisfiable.*#/properties/a"),
    ({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}, "unsatisfiable"),
    ({"$ref": "#"}, "back to itself"),
    ({"anyOf": [{"not": {"$ref": "#"}}]}, "back to itself"),
    ({"$ref": "#/$defs/missing"}, "does not exist"),
    ({"$ref": "https://example.invalid/schema.json"}, "Nothing is fetched"),
    ({"minItems": 10**9}, "limit of 100,000"),
    ({"description": "a" * 9_000_000}, "too large"),
    (nested(1000, lambda inner: {"items": inner}), "128 levels"),
    (nested(40, lambda inner: {"allOf": [inner] * 8}), "too large"),
    (CIRCULAR, "128 levels"),
    (linked(40, lambda inner: {"allOf": [inner, inner]}), "combines too much"),
    (linked(2000, lambda inner: inner), "combines too much"),
]


@pytest.mark.parametrize(("schema", "message"), BAD_SCHEMAS, ids=[message for _, message in BAD_SCHEMAS])
def test_bad_schemas(schema, message):
    for strict in (True, False):
        with pytest.raises(GrammarError, match=message):
            Grammar.json(schema, strict=strict)


def test_a_reference_to_a_real_file_is_not_read(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    with pytest.raises(GrammarError, match="Nothing is fetched"):
        Grammar.json({"$ref": path.as_uri()})


def test_a_backtracking_pattern_cannot_hang_validation():
    with pytest.raises(ValueError, match="backtracks too much"):
        Grammar.json({"pattern": "^(a|aa)+$"})._schema.parse(json.dumps("a" * 80 + "!"))


def test_large_schemas_compile():
    wide = Judge(Grammar.json({"properties": {f"k{i}": {"type": "null"} for i in range(3000)}}))
    assert wide.value({"k7": None, "k2999": None})
    assert not wide.value({"k2999": 1})
    pairs = {f"k{i}": [f"k{i ^ 1}"] for i in range(60)}
    paired = Judge(Grammar.json({"properties": dict.fromkeys(pairs, True), "dependencies": pairs}))
    assert paired.value({"k58": 1, "k59": 1})
    assert not paired.value({"k59": 1})
    assert Judge(Grammar.json({"type": "integer", "minimum": -(10**308), "maximum": 10**308})).value(1)
    tagged = [{"type": "object", "properties": {"tag": {"const": i}}, "required": ["tag"]} for i in range(500)]
    judge = Judge(Grammar.json({"oneOf": tagged}))
    assert [tag for tag in (499, 500) if judge.value({"tag": tag})] == [499]


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("regex", "(a", "does not compile"),
        ("regex", r"[^\s\S]", "unsatisfiable"),
        ("regex", "((a{1000}){1000}){1000}", "limit of 1,000,000"),
        ("lark", "begin: missing", "does not compile"),
        ("lark", 'start: "a" start', "never ends"),
        ("lark", 'start: "a" B\nB: /a+/ & /b+/', "unsatisfiable"),
        ("lark", "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(5000)), "limit of 1,000"),
        ("gbnf", 'root ::= ("a"', "invalid"),
        ("gbnf", 'root ::= "a" root', "never ends"),
        ("choice", [], "at least one"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_grammars(kind, text, message):
    with pytest.raises(GrammarError, match=message):
        getattr(Grammar, kind)(text)


@pytest.mark.parametrize(
    ("lark", "text"),
    [
        ('start: "(" start ")" // start\n  | "x"', "((x))"),
        ('start: "a" [start] start? start* start{0,2}', "aa"),
        ('?start: item\nitem[capture="x"]: "a" item -> more\n | NUMBER\n%import common.NUMBER', "a1"),
        ('start: "a" start | value\nvalue: %json {\n"title": "start",\n"const": 1}', "a1"),
        ('start: p::0x0\np::_: "a" p::set_bit(0) %if bit_clear(0)\n | "b" %if bit_set(0)', "ab"),
        ('start: /[|(]\\/{2}/ | "a" start', "a(//"),
    ],
)
def test_good_grammars_are_not_mistaken_for_endless_ones(lark, text):
    assert Judge(Grammar.lark(lark)).text(text)


@pytest.mark.slow
def test_a_grammar_with_more_symbols_than_the_engine_holds_is_refused():
    rules = {"start": tree.choice(Name(f"r{i}") for i in range(12_000))}
    for i in range(12_000):
        a, b = Name(f"a{i}"), Name(f"b{i}")
        rules[f"r{i}"] = tree.concat([tree.literal("{"), a, a])
        rules[a.name] = tree.choice([tree.concat([tree.literal("x"), b, b]), tree.literal("y")])
        rules[b.name] = tree.choice([tree.literal("z"), tree.concat(map(tree.literal, "wk"))])
    with pytest.raises(GrammarError, match="65,000 symbols"):
        matchers.check(Compiled(rules))


def test_choices_are_taken_literally():
    options = ["", 'say "hi"', "a\nb", "\\n", "结束😀", "a|b", "a", "\x00\x7f"]
    judge = Judge(Grammar.choice(options))
    assert [*filter(judge.text, [*options, "b", "\n", "say"])] == options
