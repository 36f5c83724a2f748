"""The tree that every grammar becomes, and what reads it."""

import copy
import json
import math
import pickle
import random
from typing import Literal

import pytest
from notation_support import derived, gbnf_source, random_gbnf
from schema_support import Judge

from hf_ext import Grammar, GrammarError
from hf_ext.grammar import tree
from hf_ext.grammar.derivations import shortest
from hf_ext.grammar.grammar import compiled_of
from hf_ext.grammar.notations.gbnf import read_gbnf
from hf_ext.grammar.tree import Name, Needed, Text

QUOTE = {"type": "string", "x-quote": True}


def test_the_shortest_derivation_is_the_shortest_text():
    for seed in range(60):
        written = random_gbnf(random.Random(seed), "abc")
        rules = read_gbnf(gbnf_source(written))
        lengths = shortest(rules.values(), tree.through(rules), lambda leaf: len(getattr(leaf, "text", "a")))
        assert lengths[rules["start"]] == min(map(len, derived(written, 4))), gbnf_source(written)


@pytest.mark.parametrize(("least", "derives"), [(0, True), (2, True), (3, False), (4, False)])
def test_a_rule_can_need_some_of_several_others(least, derives):
    endless = Name("endless")
    rules = {"a": Text("a"), "b": Text("b"), "endless": tree.concat([Text("("), endless])}
    needed = Needed((Name("a"), endless, Name("b")), least)
    assert (shortest([needed], tree.through(rules), lambda leaf: 1)[needed] < math.inf) == derives


@pytest.mark.parametrize(
    ("make", "good", "bad"),
    [
        (lambda: Grammar.json({"maxLength": 1, "type": "string"}), '"a"', '"ab"'),
        (lambda: Grammar.json({"uniqueItems": True}, whitespace="flexible"), "[1 ,2]", "[1 ,1]"),
        (lambda: Grammar.json(list[Literal["a"]]), '["a"]', '["b"]'),
        (lambda: Grammar.json(QUOTE, source="Ana Lima"), '"Lima"', '"Silva"'),
        (lambda: Grammar.regex("a(?!b)."), "ac", "ab"),
        (lambda: Grammar.choice(iter(["yes", "no"])), "no", "maybe"),
        (lambda: Grammar.lark('start: "(" start ")" |'), "(())", "(()"),
        (lambda: Grammar.gbnf('root ::= "a"+'), "aa", ""),
    ],
)
def test_a_grammar_can_be_sent_to_another_process(make, good, bad):
    grammar = make()
    for twin in (pickle.loads(pickle.dumps(grammar)), copy.copy(grammar), copy.deepcopy(grammar)):
        assert repr(twin) == repr(grammar)
        assert Judge(twin).text(good) and not Judge(twin).text(bad)


def test_a_schema_that_is_changed_afterwards_does_not_change_a_pickled_grammar():
    grammar = Grammar.json(schema := {"enum": [1]})
    schema["enum"] = [2]
    assert Judge(pickle.loads(pickle.dumps(grammar))).text("1")


def test_grammars_are_equal_only_if_they_are_enforced_alike():
    def json_of(schema, **options):
        return compiled_of(Grammar.json(schema, **options))

    assert len({compiled_of(Grammar.regex("a+")), compiled_of(Grammar.regex("a+"))}) == 1
    assert json_of(QUOTE, source="a b") == json_of(QUOTE, source="a b") != json_of(QUOTE, source="a c")
    # The rules are the same, and only the tracker tells how often the source has the number.
    numbers = {"type": "array", "items": {"type": "integer", "x-quote": True}}
    once, twice = json_of(numbers, source="7"), json_of(numbers, source="7 and 7")
    assert once.lark == twice.lark and once != twice


@pytest.mark.parametrize("text", ["//places {}", "\n//source x", "<token:3c613e>", "SPAN_JSON_EXACT: x", "%lark {"])
def test_no_text_of_a_grammar_is_taken_for_more(text):
    assert Judge(Grammar.choice([text])).text(text)
    assert Judge(Grammar.json({"const": text})).text(json.dumps(text))
    assert Judge(Grammar.json(QUOTE, source=f"a {text} b")).text(json.dumps(f"a {text} b"))


def test_a_reference_to_another_grammar_is_refused():
    with pytest.raises(GrammarError, match=r"line 1.*no other grammar"):
        Grammar.lark("start: @other")
