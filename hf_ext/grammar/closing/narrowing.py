"""Which of the tokens that a grammar allows would leave too little room to end.

A processor never sees a token before it is final, so each has to be judged beforehand. There are too many to try, but
most only add to free text, and the rest fall into a few kinds.
"""

from typing import NamedTuple

import numpy as np

from hf_ext.grammar.closing.plan import Plan, Planner
from hf_ext.grammar.closing.preface import outside_answer
from hf_ext.grammar.closing.spelling import WIDE
from hf_ext.grammar.state import GrammarState
from hf_ext.grammar.tracking import TrackedMatcher

_FEW = 96  # so many tokens are each tried
_MAX_TRIALS = 384
_WORK = 60_000  # questions to the matcher for one mask
_MAX_SORTED = 2048
_HORIZON = 8  # so many tokens of a plan usually show whether it still fits
_PATTERN_MARGIN = 2  # in a pattern, harmless characters can add up to a need for more
_UNTRIED_MARGIN = 12
_CHARACTERS = [*(bytes([byte]) for byte in range(WIDE)), "é".encode()]
_RARE_LETTERS = b"qzZ"  # unlikely to continue a key or a marker, so they stand for any other text
_LETTERS = bytes(byte for byte in range(WIDE) if chr(byte).isalnum())
_WIDE_BYTES = bytes(range(WIDE, 256))


Trials = dict[int, Plan | None]  # the plan after each token that was tried, if one was found


class _Text(NamedTuple):
    """How ordinary text bears on the ending."""

    idle: bytes  # the bytes that leave it as it is
    harmless: np.ndarray  # flags the `_CHARACTERS` that at least add nothing to it
    need: int  # room for the ending after a token made of those
    singly: list[int]  # tokens that may need less


def too_costly(
    planner: Planner, state: GrammarState, tail: bytes, plan: Plan, allowed: np.ndarray, room: int, trials: Trials
) -> np.ndarray:
    """Flag the `allowed` tokens after which no ending of at most `room` tokens is known.

    `trials` has the outcomes of earlier steps under the same plan, and is given this step's.
    """
    spelling = planner.spelling
    costly = np.zeros_like(allowed)
    spare = room - len(plan)
    if np.count_nonzero(allowed) <= _FEW:
        kinds, untried = [[token] for token in np.flatnonzero(allowed).tolist()], np.zeros_like(allowed)
    else:
        text = _text(planner, state, tail, plan, allowed, room)
        planned = planner.vocabulary.join([*plan.preface, *plan.answer[:8]])
        singly = planner.word_endings(tail).union(planner.vocabulary.prefixes_of(planned), text.singly)
        holds = np.bitwise_or.reduce(spelling.holds[~text.harmless], axis=0)
        suspect = np.unpackbits(holds, count=len(allowed), bitorder="little").view(bool) | spelling.ragged
        if text.need > room:
            costly, spare = allowed & ~suspect, 0  # an untried token is at best ordinary text
            # An idle beginning is not free here, so a lone letter cannot stand for longer tokens.
            singly.update(spelling.finely(bytes(byte for byte in _LETTERS if not text.harmless[byte])))
        suspect &= allowed
        # Usually only punctuation starts a new value. With too many tokens to test, leave plain words until last.
        untried = suspect & spelling.wordlike & (np.count_nonzero(suspect) > _MAX_SORTED)
        alone = [token for token in sorted(singly) if allowed[token]]
        costly[alone] = suspect[alone] = untried[alone] = False
        kinds = [[token] for token in alone] + _kinds(planner, np.flatnonzero(suspect & ~untried).tolist(), text.idle)

    work = _WORK
    refused_bytes = np.zeros(256, bool)
    for index, kind in enumerate(kinds):
        if kind == [plan.first]:
            continue
        if index >= _MAX_TRIALS or work <= 0:
            untried[kind] = True
            continue
        if kind[0] in trials and _still_holds(trials[kind[0]], state, kind[0]):
            after = trials[kind[0]]
        else:
            after, work = planner.after(state, tail, plan, kind[0], room, work)
            if work > 0:  # or else the search was cut short, and shows nothing
                trials[kind[0]] = after
        if after is None or len(after) > room:
            costly[kind] = True
            piece = planner.vocabulary[kind[0]]
            refused_bytes[list(piece)] |= len(piece) == 1
    if untried.any():
        costly |= untried & (refused_bytes[spelling.first_bytes] | (spare < _UNTRIED_MARGIN))
    return costly


def _still_holds(after: Plan | None, state: GrammarState, token: int) -> bool:
    """Where no ending was found, none is now: the room has only shrunk."""
    return state.in_answer and (after is None or after.ends(state, [token]))


def _text(planner: Planner, state: GrammarState, tail: bytes, plan: Plan, allowed: np.ndarray, room: int) -> _Text:
    held = state.machine is not None and bool(state.machine.held or state.machine.between_messages)
    if outside_answer(state.machine):
        # Any token can spoil a marker or a header that is under way, and one letter shows what that costs.
        letter = planner.spelling.finely(_RARE_LETTERS[:1]) if held else []
        spoiled = planner.after(state, tail, plan, letter[0], room, _WORK)[0] if letter else plan
        need = room + 1 if spoiled is None else len(spoiled)
        return _Text(bytes(range(256)), np.ones(len(_CHARACTERS), bool), need, [])
    margin = planner.detour * held  # the matcher has not seen what is held
    idle, harmless = _harmless(planner, state, plan)
    singly: list[int] = []
    # The plan may be spelling one key where any other could stand. Then text is judged by the ending after that.
    strays = planner.spelling.finely(bytes(byte for byte in _RARE_LETTERS if not harmless[byte]))
    if (stray := next((token for token in strays if allowed[token]), None)) is not None:
        singly = planner.spelling.finely(bytes(byte for byte in range(WIDE) if harmless[byte]))
        astray, _ = planner.after(state, tail, plan, stray, room + _UNTRIED_MARGIN, _WORK)
        if astray is None:
            return _Text(b"", np.array([char.isalpha() or char == b" " for char in _CHARACTERS]), room + 1, singly)
        plan = astray
        idle, harmless = _harmless(planner, state, plan)
    idle_bytes = bytes(byte for byte in range(WIDE) if idle[byte]) + _WIDE_BYTES * idle[WIDE]
    in_pattern = not idle[WIDE] and sum(idle) > 10
    return _Text(idle_bytes, np.array(harmless), len(plan) + margin + _PATTERN_MARGIN * in_pattern, singly)


def _harmless(planner: Planner, state: GrammarState, plan: Plan) -> tuple[list[bool], list[bool]]:
    """For each character, whether the plan's beginning can follow it; and whether it can, less its first byte."""
    finely, matcher = planner.spelling.finely, state.matcher
    # The plan has passed the tracker already, and more of such a string changes nothing for that.
    validate = (
        matcher.engine if isinstance(matcher, TrackedMatcher) and matcher.ignores_text else matcher
    ).validate_tokens
    answer = [*plan.answer, len(planner.vocabulary)]
    horizon = _HORIZON + (len(plan.answer) <= _HORIZON)
    # A letter may turn a required key into another, and where keys come in any order that shows only at the end.
    if horizon < validate([*finely(_RARE_LETTERS[:1]), *answer]) <= len(answer):
        horizon = len(answer)
    whole = answer[:horizon]
    shorter = [*finely(planner.vocabulary.join(plan.answer[:1])[1:]), *(whole[1:] if plan.answer else whole)]
    idle, harmless = [], []
    for text in _CHARACTERS:
        character = finely(text)
        taken = validate(character + whole) if character else 0
        idle.append(taken == len(character + whole))
        # Punctuation that stands for the plan's first byte may end the text, and then the rest of its token matters.
        counts = not idle[-1] and taken > 0 and text.decode().isalnum()
        harmless.append(idle[-1] or (counts and validate(character + shorter) == len(character + shorter)))
    return idle, harmless


def _kinds(planner: Planner, tokens: list[int], idle: bytes) -> list[list[int]]:
    """Group tokens that differ only in an idle beginning, shortest first."""
    pieces, missing = planner.vocabulary.pieces, planner.spelling.missing
    kinds: dict[tuple[int, bytes], list[int]] = {}
    for token in tokens:
        rest = pieces[token].lstrip(idle)
        kinds.setdefault((len(rest), rest) if rest else (-missing.get(token, 0), b""), []).append(token)
    return [kinds[key] for key in sorted(kinds)]
