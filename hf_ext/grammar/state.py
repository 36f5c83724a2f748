"""One output's place in its grammar, and the mask of what may come next."""

import copy
import ctypes
import functools
from collections.abc import Callable, Collection
from typing import NoReturn, Self

import numpy as np

from hf_ext.grammar import matchers
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.forced import forced_tokens
from hf_ext.grammar.tracking import Matcher, TrackedMatcher, start_matcher
from hf_ext.reasoning.machine import Machine, Mode, content_of
from hf_ext.tokens import Vocabulary

_KEPT_MASKS = 64
_BITS = [*(1 << bit for bit in range(31)), -(1 << 31)]  # as int32, whose last bit is its sign


def set_bit(mask: np.ndarray, token: int, value: bool = True) -> None:
    """Change one token's bit in an int32 mask."""
    word, bit = mask.item(token >> 5), _BITS[token & 31]
    mask[token >> 5] = word | bit if value else word & ~bit


def get_bit(mask: np.ndarray, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


class Constraint:
    """A grammar made ready for one tokenizer. Outputs start from copies of its matcher.

    With `whole_output`, it describes the reasoning and its markers too, and not only the answer.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: Compiled, whole_output: bool) -> None:
        self.vocabulary, self.grammar, self.whole_output = vocabulary, grammar, whole_output
        self.matcher = start_matcher(grammar, vocabulary)
        self.words = (vocabulary.derived(matchers.tokenizer_for).vocab_size + 31) // 32
        # Masks of the reasoning states before any answer, which cost a look at each marker's tokens.
        self.early_masks: dict[tuple[object, ...], tuple[np.ndarray, bool]] = {}
        self.spaced_starts: np.ndarray | None = None  # the mask of first tokens that fit without their leading space
        # A first mask shows at once whether the tokenizer can begin the grammar.
        ends = EosMasks(vocabulary, len(vocabulary) + 1, [len(vocabulary)], ())
        GrammarState(self, None).fill(np.empty(ends.words, np.int32), ends)

    @functools.cached_property
    def opens_with_choice(self) -> bool:
        """Whether the first byte tells values apart, as it does numbers and not objects."""
        return not self.matcher.deep_copy().compute_ff_bytes()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _recent_constraints(vocabulary: Vocabulary) -> Callable[[Compiled, bool], Constraint]:
    return functools.lru_cache(maxsize=8)(functools.partial(Constraint, vocabulary))


def constraint_for(vocabulary: Vocabulary, grammar: Compiled, whole_output: bool = False) -> Constraint:
    return vocabulary.derived(_recent_constraints)(grammar, whole_output)


class EosMasks:
    """Which tokens end one call, as masks as wide as its scores.

    `eos` ends it. `other_eos` is what the model or tokenizer also knows as EOS, and is never allowed.
    """

    def __init__(self, vocabulary: Vocabulary, width: int, eos: Collection[int], known_eos: Collection[int]) -> None:
        self.vocabulary = vocabulary
        self.eos = [token for token in eos if 0 <= token < width]
        self.other_eos = [token for token in dict.fromkeys(known_eos) if token not in eos and 0 <= token < width]
        self.words = (max(width, len(vocabulary) + 257) + 31) // 32  # with room for the engine's stand-ins
        bits = np.zeros((2, 32 * self.words), bool)
        bits[0, : min(width, len(vocabulary))] = True
        bits[0, self.eos + self.other_eos] = False
        bits[1, self.eos] = True
        self.text_mask, self.eos_mask = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
        self.nothing = bytes(4 * self.words)  # the empty mask

    def check(self) -> None:
        if not self.eos:
            raise ValueError(
                "A grammar needs an EOS token to end with, and this call has none that the model can emit. "
                "Pass eos_token_id=find_eos_token_ids(model, tokenizer)."
            )


def _recent_eos_masks(vocabulary: Vocabulary) -> Callable[..., EosMasks]:
    return functools.lru_cache(maxsize=16)(functools.partial(EosMasks, vocabulary))


def eos_masks_for(vocabulary: Vocabulary, width: int, eos: tuple[int, ...], known_eos: tuple[int, ...]) -> EosMasks:
    return vocabulary.derived(_recent_eos_masks)(width, eos, known_eos)


class GrammarState:
    """Follows one output. The grammar sees only the bytes that the reasoning machine calls the answer.

    Beam search, rejected drafts and padding can all bring a token that the grammar forbids. From then on the state is
    no longer `bound`, and allows only EOS.

    With `may_drop_space`, the first token may have a space that the grammar does not see.
    """

    def __init__(self, constraint: Constraint, machine: Machine | None, may_drop_space: bool = False) -> None:
        self.constraint = constraint
        self.vocabulary = constraint.vocabulary
        self.matcher = constraint.matcher.deep_copy()
        self.machine = None if constraint.whole_output else machine
        self._answered = False
        self._forced: list[int] = []  # the rest of a run of forced tokens, whose masks need no engine
        self._may_drop_space = may_drop_space and (machine is None or machine.plain)
        self.dropped_space = False  # whether the last token was such a first one
        self.bound = True
        self.forbidden: int | None = None

    @property
    def in_answer(self) -> bool:
        """Whether every further byte goes straight to the matcher."""
        return self.machine is None or self.machine.plain

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.matcher, clone.machine = self.matcher.deep_copy(), self.machine and self.machine.copy()
        return clone

    def try_token(self, token: int) -> None:
        """Advance a copy, whose reasoning machine no one else feeds."""
        machine = self.machine
        self.feed(token, None if machine is None or machine.plain else content_of(machine.feed(self.vocabulary[token])))

    def feed(self, token: int, content: bytes | None) -> None:
        """`content` is what the machine has just added to the answer, or None if it was already passing on all."""
        self.dropped_space = self._may_drop_space and self._fits_without_space(token)
        self._may_drop_space = False
        if self.dropped_space:
            self._forced, content = [], self.vocabulary[token][1:]
        elif self.machine is None:
            content = None
        if not self.bound or content == b"":
            return
        piece, plain = self.vocabulary[token], content is None
        content = content or piece
        self._answered = True
        if self._forced:
            self._forced = self._forced[1:] if self._forced[0] == token else []
        taken = bool(content) and content == piece and self.matcher.try_consume_tokens([token]) == 1
        if not taken and (plain or not consume(self.matcher, self.vocabulary, content)):
            if self.matcher.is_error():
                _give_up(self.matcher)
            self.bound, self.forbidden = False, token

    def _fits_without_space(self, token: int) -> bool:
        piece = self.vocabulary[token]
        if piece == b" ":
            return not self.matcher.compute_ff_bytes().startswith(b" ")
        return piece.startswith(b" ") and self._accepts(piece[1:])

    def may_force(self) -> bool:
        if not self.bound or self._forced or not self.in_answer:
            return True
        return self.matcher.is_accepting() or bool(self.matcher.compute_ff_bytes())

    def fill(self, mask: np.ndarray, ends: EosMasks) -> None:
        """Write the allowed tokens into `mask`, int32 `(ends.words,)`."""
        self._fill(mask, ends)
        if self._may_drop_space:
            if (spaced := self.constraint.spaced_starts) is None:
                spaced = np.zeros(self.constraint.words, np.int32)
                for token in self.vocabulary.starting_with(b" "):
                    set_bit(spaced, token, get_bit(mask, token) or self._fits_without_space(token))
                self.constraint.spaced_starts = spaced
            mask[: len(spaced)] |= spaced & ends.text_mask[: len(spaced)]

    def _fill(self, mask: np.ndarray, ends: EosMasks) -> None:
        # A channel format's answer can close only when it is complete.
        if not self.bound or (self._answered and self.machine is not None and self.machine.between_messages):
            mask[:] = ends.eos_mask
            return
        if self.machine is None or self.machine.plain:
            markers: list[int] = []
            if not self._forced:
                self._forced, markers = forced_tokens(self.matcher, self.vocabulary)
            if self._forced and get_bit(ends.text_mask, self._forced[0]):
                mask.fill(0)
                set_bit(mask, self._forced[0])
                return
            may_end = self._fill_from(self.matcher, mask, markers)
        elif self._answered or len(self.machine.held) > 64:
            may_end = self._fill_near_markers(self.machine, mask)
        else:
            kept, key = self.constraint.early_masks, (*self.machine.signature, len(mask))
            if (found := kept.get(key)) is None:
                may_end = self._fill_near_markers(self.machine, mask)
                if len(kept) >= _KEPT_MASKS:
                    kept.clear()
                kept[key] = mask.copy(), may_end
            else:
                mask[:], may_end = found
        mask &= ends.text_mask
        if may_end:
            mask |= ends.eos_mask
        elif mask.tobytes() == ends.nothing:
            needed = self.matcher.compute_ff_bytes().decode(errors="replace")[:40]
            raise GrammarError(
                f"This tokenizer cannot spell what the grammar needs next{f' ({needed!r})' if needed else ''}: "
                "it has no token for that, other than EOS. Use another grammar or another model."
            )

    def _fill_from(self, matcher: Matcher, mask: np.ndarray, also: list[int]) -> bool:
        """Write the matcher's mask and the tokens in `also`, and return whether the output may end.

        The bits past the vocabulary are still to be cleared.
        """
        engine = matcher.engine if isinstance(matcher, TrackedMatcher) else matcher
        # This finds the address in a fraction of the time of `mask.ctypes`.
        engine.unsafe_compute_mask_ptr(
            ctypes.addressof(ctypes.c_char.from_buffer(mask.data)), 4 * self.constraint.words
        )
        if engine.is_error():
            _give_up(engine)
        if isinstance(matcher, TrackedMatcher):
            matcher.narrow(mask)
        for token in also:
            set_bit(mask, token)
        return get_bit(mask, len(self.vocabulary.pieces))

    def _fill_near_markers(self, machine: Machine, mask: np.ndarray) -> bool:
        """Most tokens would resolve the held bytes as plain text. The few that would not are tried one by one."""
        settled, pending = _settle(machine)
        if not settled.answering:
            mask[:], may_end = -1, False
        elif (matcher := self._after(pending)) is None:
            mask[:], may_end = 0, False
        else:
            forced = forced_tokens(matcher, self.vocabulary)
            may_end = self._fill_from(matcher, mask, forced.tokens[:1] + forced.markers)
        for token in self._marker_tokens(machine, settled):
            set_bit(mask, token, self._permits(machine, self.vocabulary[token]))
        return may_end

    def _marker_tokens(self, machine: Machine, settled: Machine) -> set[int]:
        vocabulary = self.vocabulary
        tokens: set[int] = set()
        for marker in machine.markers.all:
            tokens.update(vocabulary.containing(marker))
            for size in range(min(len(marker), len(machine.held) + 1)):
                if machine.held.endswith(marker[:size]):
                    tokens.update(vocabulary.prefixes_of(marker[size:]), vocabulary.starting_with(marker[size:]))
        if settled.answering and settled.gap:
            tokens.update(vocabulary.starting_with(b"\n"), vocabulary.starting_with(b"\r"))
        return tokens

    def _permits(self, machine: Machine, piece: bytes) -> bool:
        probe = machine.copy()
        content = content_of(probe.feed(piece))
        if probe.closers > machine.closers:
            return self._completes(content)
        pending = _settle(probe)[1]
        if self._accepts(content + pending):
            return True
        # What is held is no part of the answer, so it must grow into a marker that belongs here.
        partial = probe.held.lstrip()
        if not partial:
            return False
        if probe.mode is Mode.TEXT:
            return probe.answering and self._completes(content)
        return self._accepts(content + pending.removesuffix(partial))

    def _accepts(self, data: bytes) -> bool:
        tokens = self.vocabulary.spell(data)
        return self.vocabulary.join(tokens) == data and (
            not data or self.matcher.validate_tokens(tokens) == len(tokens)
        )

    def _after(self, data: bytes) -> Matcher | None:
        if not data:
            return self.matcher
        matcher = self.matcher.deep_copy()
        return matcher if consume(matcher, self.vocabulary, data) else None

    def _completes(self, data: bytes) -> bool:
        matcher = self._after(data)
        return matcher is not None and matcher.is_accepting()


def _settle(machine: Machine) -> tuple[Machine, bytes]:
    """The state and the answer's new bytes if what is held turns out not to be a marker."""
    if machine.between_messages:
        return machine, b""
    settled = machine.copy()
    return settled, content_of(settled.feed(b"", final=True))


def consume(matcher: Matcher, vocabulary: Vocabulary, data: bytes) -> bool:
    """Feed bytes to a matcher, and say whether it took them all."""
    tokens = vocabulary.spell(data)
    return vocabulary.join(tokens) == data and matcher.try_consume_tokens(tokens) == len(tokens)


def _give_up(matcher: Matcher) -> NoReturn:
    matchers.raise_if_interrupted(matcher.get_error())
    reason = matcher.get_error().partition("\n")[0]
    raise GrammarError(f"The grammar engine gave up during generation: {reason}. Simplify the grammar.")
