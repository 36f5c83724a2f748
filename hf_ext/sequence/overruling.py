"""Notice where a JSON answer is not what the model wanted to write, and end the values that run away.

A value is overruled if the model's likeliest token was forbidden there, and the same schema without its bounds would
have taken it. That second grammar is compiled only once it is needed.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from hf_ext.grammar import matchers
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.schema import CompiledSchema
from hf_ext.grammar.schema.relaxing import extent_of, relaxed_grammar
from hf_ext.grammar.schema.spans import Path
from hf_ext.grammar.state import get_bit, set_bit
from hf_ext.grammar.tracking import Matcher
from hf_ext.sequence import runaways
from hf_ext.sequence.nesting import Nesting, leaves
from hf_ext.sequence.numbers import NumberTokens
from hf_ext.tokens import Vocabulary


class Overruled(NamedTuple):
    path: Path
    runaway_number: bool = False


def _recent_matchers(vocabulary: Vocabulary) -> Callable[[Compiled, str | None], LLMatcher]:
    @functools.lru_cache(maxsize=8)
    def matcher(grammar: Compiled, source: str | None) -> LLMatcher:
        return matchers.new_matcher(vocabulary, grammar if source is None else replace(grammar, source=source))

    return matcher


class Overruling:
    """Follows one answer. `copy.copy` gives one for a beam or a draft."""

    def __init__(self, vocabulary: Vocabulary, schema: CompiledSchema, source: str | None) -> None:
        self._vocabulary, self._schema, self._source = vocabulary, schema, source
        self._extent = extent_of(schema.root)
        self._text, self._nesting = b"", Nesting()
        self._relaxed: LLMatcher | None = None  # shared with copies, so never advanced in place
        self._relaxed_read = self._forced_until = 0  # offsets in the text
        self._closing: bytes | None = None  # the open brackets of a list that may take no more items
        self._barred: np.ndarray | None = None  # what `narrow` took from the last mask
        # By the text so far. Copies share it, since it may be they that are shown the model's scores.
        self._found: dict[bytes, Overruled] = {}

    @property
    def found(self) -> list[Overruled]:
        """Each path leads to a value of the text. An item that was never written stands for its list."""
        events = [event for text, event in self._found.items() if self._text.startswith(text)]
        written = {leaf.path[:n] for leaf in leaves(self._text) for n in range(len(leaf.path) + 1)} if events else ()
        return [event if event.path in written else Overruled(event.path[:-1]) for event in events]

    def feed(self, data: bytes) -> None:
        self._text += data
        self._nesting, self._barred = self._nesting.after(data), None
        if self._closing is not None and not self._nesting.brackets.startswith(self._closing):
            self._closing = None
        if self._closing is None and b"," in data:
            self._closing = runaways.looping_list(self._text, self._nesting, self._extent)

    def narrow(self, mask: np.ndarray) -> None:
        """Forbid more of a runaway, unless the grammar leaves no other way."""
        in_runaway = self._in_runaway_number
        if not in_runaway and self._closing is None:
            return
        barred = np.zeros_like(mask)
        if in_runaway:
            numerals = self._vocabulary.derived(NumberTokens).numerals
            barred[: len(numerals)] = numerals
        for token in self._vocabulary.containing(b",") if self._closing is not None else ():
            self._nesting.after(self._vocabulary[token], commas := list[bytes]())
            if self._closing in commas:
                set_bit(barred, token)
        if (mask & ~barred).any():
            self._barred = barred & mask
            mask &= ~barred

    @property
    def _in_runaway_number(self) -> bool:
        return not self._nesting.in_string and runaways.digits_run_away(self._text, self._extent)

    def may_overrule(self, data: bytes) -> bool:
        """Whether only a bound forces the token with these bytes, which are none for EOS."""
        if self._barred is not None:
            return True
        # After 0, even an unbounded integer has to end.
        if not (self._extent.can_forbid if self._text[-1:].isdigit() else self._extent.can_force and data):
            return False
        if len(self._text) + max(len(data), 1) > self._forced_until:
            if (relaxed := self._relaxed_matcher()) is None:
                return False
            self._forced_until = len(self._text) + len(relaxed.compute_ff_bytes())
        return len(self._text) + max(len(data), 1) > self._forced_until

    def forget(self) -> None:
        """Scores come again for this text. The earlier ones were an assistant's."""
        if self._found:
            self._found.pop(self._text, None)

    def judge(self, token: int, data: bytes, strict: Matcher) -> Overruled | None:
        """The model's likeliest token is forbidden. `data` is its bytes, or none for EOS."""
        if self._barred is not None and self._in_runaway_number:  # digits may only ever have been its second choice
            event = None if runaways.only_loses_precision(self._text) else Overruled(_path_at(self._text), True)
        elif self._barred is not None and self._closing is not None and get_bit(self._barred, token):
            event = Overruled(_path_at(self._text)[: len(self._closing) - 1])
        else:
            event = self._judge_bound(data if self._text else data.lstrip(), strict)
        if event is not None:
            self._found[self._text] = event
        return event

    def _judge_bound(self, data: bytes, strict: Matcher) -> Overruled | None:
        if not self._extent.can_forbid or (relaxed := self._relaxed_matcher()) is None:
            return None
        if not data:
            return Overruled(()) if relaxed.is_accepting() and not strict.is_accepting() else None
        byte_tokens = self._vocabulary.derived(matchers.byte_tokens)
        tokens = [byte_tokens[byte] for byte in itertools.takewhile(byte_tokens.__contains__, data)]
        if (taken := strict.validate_tokens(tokens)) >= relaxed.validate_tokens(tokens):
            return None
        text, refused, nesting = self._text + data[:taken], data[taken], self._nesting.after(data[:taken])
        path = _path_at(text)
        if nesting.between_items and refused in b",]":
            other = byte_tokens[ord("]") if refused == ord(",") else ord(",")]
            if not text[-1:].isdigit() or strict.validate_tokens([*tokens[:taken], other]) > taken:
                return Overruled(path[: len(nesting.brackets) - 1])
        if self._source is not None and _repeats_an_item(text + bytes([refused]), path):
            self._closing = nesting.brackets  # the model has run out of things to list
        return Overruled(path)

    def _relaxed_matcher(self) -> LLMatcher | None:
        """None if the text has left its grammar, as a tool call does."""
        if self._relaxed is None:
            if self._relaxed_read or (grammar := relaxed_grammar(self._schema.root, self._schema.style)) is None:
                return None
            self._relaxed = self._vocabulary.derived(_recent_matchers)(grammar, self._source)
        unread, matcher = self._text[self._relaxed_read :], self._relaxed.deep_copy()
        tokens = self._vocabulary.spell(unread)
        follows = matcher.try_consume_tokens(tokens) == len(tokens)
        self._relaxed, self._relaxed_read = matcher if follows else None, len(self._text)
        return self._relaxed


def _path_at(text: bytes) -> Path:
    """That of the value which `text` ends in, or which comes next."""
    begins_value = text.rstrip()[-1:] in (b"", b"[", b",", b":")
    return max(leaves(text + b"0" * begins_value), key=lambda leaf: leaf.start, default=((),))[0]


def _repeats_an_item(text: bytes, path: Path) -> bool:
    """Whether `text` ends in the beginning of an earlier item of the same list."""
    if not path or not isinstance(path[-1], int):
        return False
    starts = {leaf.path: leaf.start for leaf in leaves(text) if leaf.path[:-1] == path[:-1]}
    begun = text[starts.pop(path, len(text)) :].rstrip(b",]")
    return bool(begun) and any(text.startswith(begun, start) for start in starts.values())
