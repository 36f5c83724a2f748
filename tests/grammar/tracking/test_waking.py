"""The tracker reads nothing until an undeclared key is written. That must not change a mask."""

import json

import numpy as np
import pytest

from hf_ext import Grammar
from hf_ext.grammar.grammar import compiled_of
from hf_ext.grammar.state import Constraint, EosMasks, GrammarState, get_bit
from hf_ext.tokens import vocabulary_of

ITEM = {"type": "object", "properties": {"id": {"type": "integer"}, "note": {"type": "string"}}}
SCHEMA = {"type": "object", "properties": {"items": {"type": "array", "items": ITEM}}}
VALUE = {"items": [{"id": 1, "note": '", "x": 1, "x'}, {"id": 2, "x": {"x": []}, "y": 0}], "x": 1, "z": 2}


@pytest.mark.parametrize("key_order", ["declared", "any"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_matcher_that_slept_masks_as_one_that_did_not(tokenizer, key_order, indent):
    vocabulary = vocabulary_of(tokenizer)
    grammar = Grammar.json(SCHEMA, key_order=key_order, whitespace="flexible" if indent else "fixed")
    constraint = Constraint(vocabulary, compiled_of(grammar), False)
    ends = EosMasks(vocabulary, len(tokenizer), [tokenizer.eos_token_id], ())
    sleeper, reader = GrammarState(constraint, None), GrammarState(constraint, None)
    reader.matcher._is_asleep = False

    def mask_of(state):
        state.fill(mask := np.empty(ends.words, np.int32), ends)
        return mask

    slept = 0
    for token in tokenizer.encode(json.dumps(VALUE, indent=indent).rpartition('"z"')[0] + '"x'):
        assert np.array_equal(mask_of(sleeper), mask_of(reader))
        slept += sleeper.matcher._is_asleep
        sleeper.feed(token, None)
        reader.feed(token, None)
    assert sleeper.bound and slept > 20
    closers, letter = [*tokenizer.encode('"'), *tokenizer.encode('":')], tokenizer.encode("y")[0]
    assert get_bit(mask_of(sleeper), letter) and not any(get_bit(mask_of(sleeper), token) for token in closers)
