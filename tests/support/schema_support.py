"""Run a grammar, with its tracker, over single bytes: judge a text, or write a random one."""

import functools
import json

from llguidance import LLMatcher, LLTokenizer
from support import small_tokenizer

from hf_ext.grammar import matchers
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.grammar import compiled_of
from hf_ext.grammar.tracking.matcher import start_matcher
from hf_ext.tokens import vocabulary_of

BYTES = LLTokenizer("byte")
_CLOSERS = b'"]},0123456789'


@functools.cache
def _bytes():
    tokenizer = small_tokenizer()
    vocabulary = vocabulary_of(tokenizer)
    return tokenizer, vocabulary, matchers.byte_tokens(vocabulary)


def repeats_a_key(text):
    found = []
    json.loads(text, object_pairs_hook=lambda pairs: found.append(len(dict(pairs)) < len(pairs)))
    return any(found)


class Judge:
    """Takes a `Grammar`, or a compiled one."""

    def __init__(self, grammar):
        compiled = grammar if isinstance(grammar, Compiled) else compiled_of(grammar)
        if compiled.tracked:  # the tracker needs one of our vocabularies
            _, vocabulary, self.tokens = _bytes()
            self.matcher = start_matcher(compiled, vocabulary)
        else:
            self.tokens = {byte: byte for byte in range(255)}
            self.matcher = LLMatcher(BYTES, compiled.lark, log_level=0, limits=matchers._LIMITS)
            assert not self.matcher.is_error(), self.matcher.get_error()

    def text(self, text):
        matcher, tokens = self.matcher.deep_copy(), [self.tokens[byte] for byte in text.encode()]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def value(self, value):
        return self.text(json.dumps(value, ensure_ascii=False))

    def allowed(self, matcher):
        if forced := matcher.compute_ff_bytes():
            return [forced[0]]
        bias = matcher.compute_logit_bias()
        return [byte for byte, token in self.tokens.items() if bias[token]]

    def walk(self, rng, limit=400):
        """Random text that the masks allow, or None if it has not ended within `limit` bytes."""
        matcher, written = self.matcher.deep_copy(), bytearray()
        while len(written) < limit:
            if matcher.is_accepting() and rng.random() < 0.2:
                return written.decode()
            if not (allowed := self.allowed(matcher)):
                assert not matcher.is_error() and matcher.is_accepting(), f"stuck after {bytes(written)}"
                return written.decode()
            hurried = [byte for byte in allowed if byte in _CLOSERS[: 3 if len(written) > 40 else None]]
            plain = [byte for byte in allowed if byte < 128]
            written.append(rng.choice(rng.choice([hurried, plain, allowed]) or allowed))
            assert matcher.try_consume_tokens([self.tokens[written[-1]]]), f"refused {bytes(written)}"
        return None
