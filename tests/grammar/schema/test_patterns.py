"""A schema's patterns in each dialect, against an engine that searches for them."""

import random
import re

import pytest
from notation_support import all_texts, random_pattern
from pydantic_core import SchemaValidator, core_schema
from schema_support import Judge

from hf_ext import Grammar, GrammarError
from hf_ext.grammar.grammar import schema_of

TEXTS = all_texts('ab \n"é', 3)


def string(pattern, dialect, **options):
    return Grammar.json({"type": "string", "pattern": pattern, "x-regex-engine": dialect}, **options)


def test_random_patterns_are_searched_for_as_python_does():
    enforced = 0
    for seed in range(40):
        pattern = random_pattern(random.Random(seed))
        expected = set(filter(re.compile(pattern).search, TEXTS))
        try:
            grammar = string(pattern, "python-re", strict=False)
        except GrammarError as error:
            assert "unsatisfiable" in str(error) and not expected, pattern
            continue
        assert set(filter(schema_of(grammar).root["pattern"].matches, TEXTS)) == expected, pattern
        if not grammar.unenforced:
            enforced += 1
            assert set(filter(Judge(grammar).value, TEXTS)) == expected, pattern
    assert enforced >= 20


@pytest.mark.parametrize(
    "pattern", [r"\<a", r"b\>", r"\b{start}.\b{end}", r"\b{start-half} ", r"a\b{end-half}", r"(?m)^[\w&&[^a]]$"]
)
def test_what_only_rust_has(pattern):
    rust = SchemaValidator(core_schema.str_schema(pattern=pattern))
    assert set(filter(Judge(string(pattern, "rust-regex")).value, TEXTS)) == set(filter(rust.isinstance_python, TEXTS))


@pytest.mark.parametrize(
    "pattern", [r"^(\w+)/{id}/\1$", r"^(\w+) {s} \1$", r"^(\w+) \1$", r"(?i)^(a) \1$", r"^(m)?(?(1)²|a)", "^(?:a )++a$"]
)
def test_a_backtracking_pattern_is_validated_as_python_reads_it(pattern):
    texts = ["a/{id}/a", "a {s} a", "m² m²", "a A", "a a", "ma", "b"]
    matches = schema_of(string(pattern, "python-re", strict=False)).root["pattern"].matches
    assert list(filter(matches, texts)) == list(filter(re.compile(pattern).search, texts))


def test_deep_groups_are_validated_or_refused_at_once():
    assert schema_of(string("(a|" * 100 + "b" + ")*" * 100, "ecma-262", strict=False)).parse('"a"') == "a"
    with pytest.raises(GrammarError, match="too deeply"):
        string("(a|" * 230 + "b" + ")*" * 230, "ecma-262", strict=False)


@pytest.mark.parametrize(
    ("pattern", "dialect"),
    [(r"^(x){0}(a|b)(?<last>c)\2\k<last>$", "ecma-262"), (r"^(a|b)c\1c$", "python-re"), ("^(?>ac|a)ac$", "python-re")],
)
def test_what_no_grammar_can_enforce_is_still_validated(pattern, dialect):
    with pytest.raises(GrammarError, match="cannot enforce #/pattern"):
        string(pattern, dialect)
    schema = schema_of(string(pattern, dialect, strict=False))
    assert schema.parse('"acac"') == "acac"
    with pytest.raises(ValueError, match="does not match"):
        schema.parse('"acbc"')
