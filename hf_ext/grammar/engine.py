"""llguidance, set up to read tokens as the same bytes as every other part."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from hf_ext.grammar.errors import GrammarError
from hf_ext.reasoning.dialects import TOOL_MARKERS
from hf_ext.tokens import Vocabulary

Spec = dict[str, Any]  # one llguidance grammar: {"json_schema": ...} or {"lark_grammar": ...}

# Verbose errors would quote the generated text.
_LIMITS = LLParserLimits(verbose_errors=False)


def serialise(specs: Sequence[Spec]) -> str:
    """The first grammar is the main one, and refers to the others by their `name`."""
    return json.dumps({"grammars": specs})


def check(source: str) -> None:
    """Raise `GrammarError` unless the serialised grammar compiles."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=_LIMITS)
    if failed:
        raise GrammarError(f"The grammar does not compile: {messages[0].strip()}")


class _Tokens:
    """The vocabulary as `TokenizerWrapper` reads it, with stand-ins past its end that no model can emit.

    One is EOS, because which ids end the output depends on the call. The others are the single bytes that
    the tokenizer lacks: llguidance computes wrong masks for text that it cannot tokenize.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Tool-call markers are text to a grammar, even where the tokenizer calls them special.
        self._markers = {i for i in vocabulary.special if vocabulary[i].decode(errors="replace") in TOOL_MARKERS}
        self.eos_token_id = len(vocabulary)
        self._missing = [bytes([byte]) for byte in range(255) if not vocabulary.spell(bytes([byte]))]
        self.tokens = [*vocabulary.pieces, b"<hf_ext:eos>", *self._missing]
        self.special_token_ids = [*(vocabulary.special - self._markers), self.eos_token_id]

    def __call__(self, text: str | bytes) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        tokens: list[int] = []
        while data:
            spelled = self._vocabulary.encode(data, self._markers)
            tokens += spelled or [self.eos_token_id + 1 + self._missing.index(data[:1])]
            data = data[len(self._vocabulary.join(spelled)) or 1 :]
        return tokens


def tokenizer_for(vocabulary: Vocabulary) -> LLTokenizer:
    """Slow: call it through `vocabulary.derived`."""
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))


def new_matcher(vocabulary: Vocabulary, source: str) -> LLMatcher:
    """Compile a serialised grammar. In its masks, bit `len(vocabulary)` means that the output may end."""
    matcher = LLMatcher(vocabulary.derived(tokenizer_for), source, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise GrammarError(f"The grammar does not compile for this tokenizer: {matcher.get_error().strip()[:400]}")
    return matcher
