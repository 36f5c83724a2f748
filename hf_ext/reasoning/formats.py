"""Reasoning formats as data. The presets are in markers.json."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from hf_ext.wording import Term, Wording

PRESETS: dict[str, dict[str, Any]] = json.loads(resources.files(__package__).joinpath("markers.json").read_bytes())
K2_TAGS = {"high": "ifm|think", "medium": "ifm|think_fast", "low": "ifm|think_faster"}


@dataclass(frozen=True)
class ReasoningFormat:
    """How a model marks its reasoning. Each field but `wrap` is a string or a list of alternatives.

    Attributes:
        start: Opens reasoning, if only whitespace comes before it.
        end: Closes reasoning. A thinking budget forces the first one.
        handoff: Also closes reasoning, and stays as the start of the answer, as a tool call does.
        wrap: Pairs of an opener and a closer that are removed from around the answer.
        drop: Removed from the answer wherever they stand.
        turn: Assistant headers. Whatever follows the last one in the prompt decides the starting state.

    Example:
        >>> from hf_ext import ReasoningFormat, ReasoningSplitter
        >>> ReasoningSplitter(ReasoningFormat("<plan>", "</plan>")).split("<plan>Add.</plan>5")
        ('Add.', '5')
    """

    start: Sequence[str]
    end: Sequence[str]
    handoff: Sequence[str] = ()
    wrap: Sequence[Sequence[str]] = ()
    drop: Sequence[str] = ()
    turn: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("start", "end", "handoff", "drop", "turn"):
            object.__setattr__(self, name, _markers(name, getattr(self, name)))
        object.__setattr__(self, "wrap", tuple(_markers("wrap", pair) for pair in self.wrap))
        if not self.start or not self.end:
            raise ValueError("A ReasoningFormat needs at least one start marker and one end marker.")
        if any(len(pair) != 2 for pair in self.wrap):
            raise ValueError('wrap is a list of pairs, such as [("<answer>", "</answer>")].')
        if set(self.start) & set(self.end):
            raise ValueError("A marker cannot both start and end reasoning.")
        if any(marker[0].isspace() for marker in (*self.start, *(opener for opener, _ in self.wrap))):
            raise ValueError("An opening marker cannot begin with whitespace, which is skipped before it anyway.")


@dataclass(frozen=True)
class ChannelFormat:
    """A format of messages, each a header and a body. The first route found in a header says what the body is."""

    header_end: tuple[str, ...]
    body_end: tuple[str, ...]
    routes: tuple[tuple[str, str], ...]
    turn: tuple[str, ...]
    answer_header: str
    other_headers: tuple[str, ...]  # of reasoning and of text; a grammar of tool calls allows only these


Format = ReasoningFormat | ChannelFormat


def all_markers(format_: Format) -> tuple[str, ...]:
    if isinstance(format_, ChannelFormat):
        return (*format_.header_end, *format_.body_end, format_.answer_header)
    wrappers = (marker for pair in format_.wrap for marker in pair)
    return (*format_.start, *format_.end, *format_.handoff, *format_.drop, *wrappers)


def _markers(name: str, value: object) -> tuple[str, ...]:
    markers = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(marker, str) for marker in markers):
        raise TypeError(f"{name} must be a string or a list of strings.")
    if not all(markers):
        raise ValueError(f"{name} holds an empty marker, which would match everywhere.")
    return markers


def preset(name: str, effort: str | None = None, suffix: str | None = None) -> Format:
    """Look up a preset, filling in K2's effort and Hunyuan's suffix."""
    if name not in PRESETS:
        advice = Term("Pass a ReasoningFormat", "--reasoning takes auto, none")
        raise ValueError(Wording(f"Unknown reasoning format {name!r}. ", advice, f" or one of: {', '.join(PRESETS)}."))
    if effort is not None and effort not in K2_TAGS:
        raise ValueError(f'Unknown effort {effort!r}. K2 Horizon has "high", "medium" and "low".')

    def fill(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(fill, value))
        return value.replace("{tag}", K2_TAGS[effort or "high"]).replace("{suffix}", suffix or "")

    fields = {key: fill(value) for key, value in PRESETS[name].items()}
    return ChannelFormat(**fields) if "routes" in fields else ReasoningFormat(**fields)


def with_extra(
    format_: Format, *, end: Sequence[str] = (), turn: Sequence[str] = (), handoff: Sequence[str] = ()
) -> Format:
    """Add end markers or assistant headers to a tagged format, and handoff markers if it has none."""
    if isinstance(format_, ChannelFormat):
        if end:
            raise ValueError("extra_end does not apply to a format with channels.")
        return format_
    ends = (*format_.end, *_markers("extra_end", end))
    return dataclasses.replace(format_, end=ends, turn=(*format_.turn, *turn), handoff=format_.handoff or handoff)
