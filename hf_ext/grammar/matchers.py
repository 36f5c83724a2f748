"""llguidance, set up to read tokens as the same bytes as every other part."""

import functools
import weakref
from collections import deque
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.token_references import lark_with_ids
from hf_ext.grammar.tree import Node, Terminal
from hf_ext.tokens import Vocabulary

# Several times llguidance's defaults, which large real schemas pass, and still at most a second or so a step.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=4_000_000,
    step_max_items=1_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,  # they would quote the generated text
)
# Sets of tokens that llguidance allows whole, unexamined, wherever it can. Its defaults, and two more lengths
# for strings that near their maxLength.
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{size}}}' for size in (6, 10, 16, 30, ""))]
MAX_SOURCE = 16_000_000
SURELY_SMALL = 50_000  # characters of a grammar that is far from every limit of size
_REHEARSED_BYTES = 32


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _on_bytes(grammar: Compiled) -> LLMatcher:
    return LLMatcher(_bytes(), grammar.lark, log_level=0, limits=_LIMITS)


def _one_terminal(expression: Node, source: str | None) -> Compiled:
    return Compiled({"start": Terminal(expression)}, source=source)


def matches_nothing(expression: Node, source: str | None = None) -> bool:
    """Raises `GrammarError` if the regular expression is too complex to tell. `source` fills its slots."""
    grammar = _one_terminal(expression, source)
    return _is_known_empty(grammar) if source is None else _is_empty(grammar)  # a source is too large to keep


def _is_empty(grammar: Compiled) -> bool:
    matcher = _on_bytes(grammar)
    matcher.compute_bitmask()
    if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
        raise GrammarError(matcher.get_error().strip()[:200])
    return matcher.is_error()


_is_known_empty = functools.lru_cache(maxsize=256)(_is_empty)


def few_texts(expression: Node, enough: int, source: str | None = None) -> list[str] | None:
    """The texts of a regular expression, or None if there are at least `enough`."""
    texts: list[str] = []
    # Each of these beginnings leads to a text of its own, so a wide terminal is settled in a step or two.
    begun = deque([(_on_bytes(_one_terminal(expression, source)), b"")])
    while begun and len(texts) + len(begun) < enough:
        matcher, data = begun.popleft()
        if data:
            matcher = matcher.deep_copy()
            matcher.consume_token(data[-1])
        if matcher.is_accepting():
            texts.append(data.decode())
        begun += [
            (matcher, data + bytes([byte])) for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias
        ]
    return None if len(texts) + len(begun) >= enough else texts


def check(grammar: Compiled) -> None:
    """Raise `GrammarError` unless the grammar compiles."""
    if len(grammar.lark) > MAX_SOURCE:
        raise GrammarError(f"The grammar is too large: the limit is {MAX_SOURCE:,} characters.")
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar.lark, limits=_LIMITS)
    if failed:
        raise GrammarError(f"The grammar does not compile: {messages[0].strip()[:600]}")
    # Validation stops short of numbering the symbols, which have 16 bits.
    if len(grammar.lark) > SURELY_SMALL and "panic" in _on_bytes(grammar).get_error()[:9]:
        raise GrammarError("The grammar is too large: llguidance's limit is about 65,000 symbols. Split it.")


def accepts(grammar: Compiled, text: str) -> bool:
    """Whether the grammar matches all of `text`."""
    matcher, data = _on_bytes(grammar), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def rehearse(grammar: Compiled) -> None:
    """Write the start of one text, byte by byte, to meet now what would otherwise stop generation."""
    matcher = _on_bytes(grammar)
    if matcher.is_error():
        return  # it compiled without a tokenizer, so it names special tokens, which only a real one has
    forced = True
    for step in range(_REHEARSED_BYTES):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
            raise GrammarError(f"The grammar is too complex to enforce: {matcher.get_error().strip()[:200]}")
        if matcher.is_error() and forced:
            raise GrammarError("The grammar is unsatisfiable: no text matches it.")
        if not allowed:
            return
        forced = forced and len(allowed) == 1 and not matcher.is_accepting()
        matcher.consume_token(allowed[step % len(allowed)])


class _Tokens:
    """The vocabulary as `TokenizerWrapper` reads it, with stand-ins past its end that no model can emit.

    One is EOS, because which ids end the output depends on the call. The others are the single bytes that
    the tokenizer lacks: llguidance computes wrong masks for text that it cannot tokenize.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        # The vocabulary owns the engine's tokenizer, and Python cannot collect a cycle that passes through Rust.
        self._vocabulary = weakref.proxy(vocabulary)
        self.eos_token_id = len(vocabulary)
        self._missing = _missing_bytes(vocabulary)
        self.tokens = [*vocabulary.pieces, b"<hf_ext:eos>", *self._missing]
        self.special_token_ids = [*(vocabulary.special - vocabulary.tool_markers), self.eos_token_id]
        # llguidance asks for the same forced text at every step, in every row.
        self._recent = functools.lru_cache(maxsize=4096)(self._encode)

    def __call__(self, text: str | bytes) -> list[int]:
        return self._recent(text) if len(text) <= 256 else self._encode(text)

    def _encode(self, text: str | bytes) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        tokens: list[int] = []
        while data:
            spelled = self._vocabulary.encode(data, self._vocabulary.tool_markers)
            tokens += spelled or [self.eos_token_id + 1 + self._missing.index(data[:1])]
            data = data[len(self._vocabulary.join(spelled)) or 1 :]
        return tokens


def _missing_bytes(vocabulary: Vocabulary) -> list[bytes]:
    return [bytes([byte]) for byte in range(255) if not vocabulary.spell(bytes([byte]))]


def byte_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The engine's token for each byte, which may be a stand-in."""
    stand_ins = {data: len(vocabulary) + 1 + index for index, data in enumerate(_missing_bytes(vocabulary))}
    return {byte: stand_ins.get(bytes([byte])) or vocabulary.spell(bytes([byte]))[0] for byte in range(255)}


def tokenizer_for(vocabulary: Vocabulary) -> LLTokenizer:
    """Slow: call it through `vocabulary.derived`."""
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), slices=_SLICES)


def _running_limits() -> LLParserLimits:
    """Patterns are tried one at a time on single bytes. All of them, on a whole vocabulary, get more room."""
    return LLParserLimits(
        max_items_in_row=_LIMITS.max_items_in_row,
        initial_lexer_fuel=20 * _LIMITS.initial_lexer_fuel,
        step_lexer_fuel=20 * _LIMITS.step_lexer_fuel,
        step_max_items=20 * _LIMITS.step_max_items,
        max_lexer_states=4 * _LIMITS.max_lexer_states,
        max_grammar_size=_LIMITS.max_grammar_size,
        verbose_errors=False,
    )


def new_matcher(vocabulary: Vocabulary, grammar: Compiled) -> LLMatcher:
    """At the start of a grammar. In its masks, bit `len(vocabulary)` means that the output may end."""
    return vocabulary.derived(_recent_matchers)(grammar).deep_copy()


def _recent_matchers(vocabulary: Vocabulary) -> Callable[[Compiled], LLMatcher]:
    return functools.lru_cache(maxsize=32)(functools.partial(_first_matcher, vocabulary))


def _first_matcher(vocabulary: Vocabulary, grammar: Compiled) -> LLMatcher:
    lark = lark_with_ids(grammar, vocabulary)
    matcher = LLMatcher(vocabulary.derived(tokenizer_for), lark, log_level=0, limits=_running_limits())
    raise_if_interrupted(matcher.get_error())
    if matcher.is_error():
        raise GrammarError(f"The grammar does not compile for this tokenizer: {matcher.get_error().strip()[:400]}")
    return matcher


def raise_if_interrupted(error: str) -> None:
    """llguidance turns an exception in our tokenizer's callback into an error message, even a signal's."""
    for kind in (KeyboardInterrupt, SystemExit, MemoryError):
        if f"PyErr {{ type: {kind!r}" in error:
            raise kind
