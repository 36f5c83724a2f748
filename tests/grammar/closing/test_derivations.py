"""close_at_limit on grammars as people write them, and on objects with many optional keys."""

import json
import random
import re

import numpy as np
import pytest
from schema_support import Judge
from support import small_tokenizer

from hf_ext import Grammar
from hf_ext.grammar.closing.narrowing import too_costly
from hf_ext.grammar.closing.plan import Plan, Planner
from hf_ext.grammar.grammar import compiled_of
from hf_ext.grammar.state import Constraint, GrammarState, consume
from hf_ext.tokens import vocabulary_of

SUMS = r"""
root ::= (expr "=" term "\n")+
expr ::= term ([-+] term)*
term ::= [a-z] | "(" expr ")"
"""
STEPS = r"""
root ::= ("Thought: " [^\n]+ "\nAction: " list "\n")* "Final Answer: " .+
list ::= "[" list* "]"
"""
SQL = """
start: select ";"
select: "SELECT"i column "FROM"i (NAME | "(" select ")" NAME NAME) ["WHERE"i column "IS"i "NULL"i]
column: NAME | NAME "(" column ")"
NAME: /[a-z]+/
%ignore " "
%ignore /--.*/
"""


def ending(grammar, written):
    vocabulary = vocabulary_of(small_tokenizer())
    state = GrammarState(Constraint(vocabulary, compiled_of(grammar), False), None)
    assert consume(state.matcher, vocabulary, written.encode())
    return vocabulary.join(Planner(state).find(state, written.encode(), None, 100).answer).decode()


@pytest.mark.parametrize(
    ("build", "text", "shortest"),
    [
        (Grammar.gbnf, SUMS, {"": "a=a\n", "((b+": "a))=a\n"}),
        (Grammar.gbnf, STEPS, {"": "Final Answer: a", "Thought: so\nAct": "ion: []\nFinal Answer: a"}),
        (Grammar.lark, SQL, {"": "SELECT a FROM a;", "select b from (select f(g(x": "))FROM a)a a;"}),
    ],
    ids=["sums", "steps", "sql"],
)
def test_the_ending_of_a_recursive_grammar_is_its_shortest_derivation(build, text, shortest):
    grammar = build(text)
    assert {written: ending(grammar, written) for written in shortest} == shortest


def test_optional_keys_may_be_skipped_in_any_number():
    keys = [f"k{number}" for number in range(100)]
    schema = {"properties": dict.fromkeys(keys, True), "required": ["k50"], "additionalProperties": False}
    judge, rng = (
        Judge(Grammar.json(schema | {"type": "object", "dependentRequired": {"k3": ["k40"]}})),
        random.Random(0),
    )
    for key in keys:
        chosen = {key, *rng.sample(["k3", "k40", "k50", "k50", "k50"], 2)}
        valid = "k50" in chosen and ("k3" not in chosen or "k40" in chosen)
        assert judge.text(json.dumps({key: 0 for key in keys if key in chosen})) == valid


@pytest.mark.parametrize(("word", "room"), [("ædia", 22), (" amino", 23)])
def test_a_key_that_leaves_no_room_to_end_is_forbidden(tokenizer, word, room):
    inner = {"properties": {"a": {"type": "integer"}, "b": {"type": "boolean"}}, "required": ["a", "b"]}
    ids = {"type": "array", "items": inner | {"type": "object", "additionalProperties": False}}
    properties = {"Effect": {"const": "Deny"}, "Action": {"const": "*"}, "Ids": ids}
    grammar = Grammar.json({"type": "object", "properties": properties, "required": list(properties)}, key_order="any")
    vocabulary, written = vocabulary_of(tokenizer), b'{"Ids": [], "'
    state = GrammarState(Constraint(vocabulary, compiled_of(grammar), False), None)
    assert consume(state.matcher, vocabulary, written)
    planner, plan = Planner(state), Plan(vocabulary, [], tokenizer.encode('Action": "*", "Effect": "Deny"}'))
    allowed = np.frombuffer(state.matcher.compute_logit_bias(), np.uint8)[: len(vocabulary)] > 0
    [token] = tokenizer.encode(word)
    costly = too_costly(planner, state, written, plan, allowed, room, {})[token]
    assert costly == (len(planner.after(state, written, plan, token, 100, 60_000)[0]) > room)


@pytest.mark.parametrize(
    ("pattern", "length"), [(r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!?]).{8,}$", 8), ("^(?=.*foo)(?=.*bar)", 6)]
)
def test_a_string_that_must_hold_several_things_has_a_short_ending(pattern, length):
    text = json.loads(ending(Grammar.json({"type": "string", "pattern": pattern}), ""))
    assert re.search(pattern, text) and len(text) == length
