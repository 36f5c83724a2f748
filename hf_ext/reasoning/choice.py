"""Turn a `reasoning=` argument and a prompt into the state machine's starting state."""

import copy
from collections.abc import Sequence
from typing import Self

from transformers import PreTrainedTokenizerBase

from hf_ext.reasoning.detect import SUFFIXED_THINK, detect_format, generation_prompt
from hf_ext.reasoning.formats import K2_TAGS, PRESETS, Format, ReasoningFormat, preset, with_extra
from hf_ext.reasoning.learning import reasoning_field
from hf_ext.reasoning.machine import Machine, Markers, Section, markers_of
from hf_ext.reasoning.template import ChatTemplate

ReasoningArgument = str | ReasoningFormat | None

_K2 = "k2_horizon"
# K2 Horizon 3.7B is reported to close medium and low effort with the high effort's tag.
_K2_EXTRA_END = ("</ifm|think>",)


class ReasoningChoice:
    """The format that a user chose, or that their tokenizer has. False if there is none."""

    def __init__(
        self,
        reasoning: ReasoningArgument,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        effort: str | None = None,
        suffix: str | None = None,
        extra_end: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(reasoning, ReasoningArgument):
            raise TypeError(
                f'reasoning must be "auto", the name of a preset, a ReasoningFormat or None, '
                f"got {type(reasoning).__name__}."
            )
        self._auto = reasoning == "auto"
        self._own_format = isinstance(reasoning, ReasoningFormat)
        self._on_raw_text = not self._auto
        self._may_call: bool | None = True
        if self._auto:
            if tokenizer is None:
                raise ValueError('"auto" needs a tokenizer: pass the tokenizer itself, or name a preset.')
            reasoning, found_suffix = detect_format(tokenizer)
            suffix = found_suffix if suffix is None else suffix
        self.format = reasoning
        self._effort, self._suffix = effort, suffix
        self._extra_end = (_K2_EXTRA_END if reasoning == _K2 else ()) if extra_end is None else extra_end
        self._turn: tuple[str, ...] = ()
        self._handoff: tuple[str, ...] = ()
        self.turn: tuple[bytes, ...] = ()  # the format's own assistant headers
        self.has_channels = False
        self.field: str | None = None  # the key of a message from which the chat template reads reasoning
        if reasoning is not None:
            markers = self._markers(b"")
            self.turn, self.has_channels = markers.turn, markers.channels
            if tokenizer is not None:
                self._turn = _own_header(generation_prompt(tokenizer).encode(), markers)
                self.field = ChatTemplate(tokenizer).learned(reasoning_field)
        for option, value, owner in (("effort", effort, _K2), ("suffix", suffix, "hy")):
            if value is not None and reasoning != owner:
                raise ValueError(f"{option}= applies only to the format {owner!r}.")

    def __bool__(self) -> bool:
        return self.format is not None

    def with_tools(self, may_call: bool | None, call_markers: Sequence[str] = ()) -> Self:
        """A copy in which a call ends reasoning only if the model may call a tool. `None` means that is not known.

        `call_markers` serve a detected format that has no handoff markers. Those of a user's own format always apply.
        """
        clone = copy.copy(self)
        clone._may_call = self._own_format or may_call
        clone._handoff = tuple(call_markers) if self._auto else ()
        return clone

    def on_raw_text(self) -> Self:
        """A copy in which the model may open reasoning after raw text too, as it may under a named format."""
        clone = copy.copy(self)
        clone._on_raw_text = self._on_raw_text or not self.has_channels
        return clone

    def begin(self, prompt: bytes | None) -> Machine | None:
        """The state after `prompt`, or `None` where all output is the answer."""
        if self.format is None:
            return None
        markers = self._markers(prompt or b"")
        machine = Machine.after(markers, prompt or b"")
        # "auto" leaves raw text alone. But a chat may end with a whole message, if the model writes its own header.
        is_chat = prompt is None or (markers.channels and prompt.endswith(markers.end))
        if machine is None and (is_chat or self._on_raw_text):
            machine = Machine(markers)
            if self.format == _K2 and prompt is None:
                machine.section = Section.REASONING
        return machine

    def _markers(self, prompt: bytes) -> Markers:
        format_: Format
        if isinstance(self.format, str):
            format_ = preset(self.format, self._effort_for(prompt), self._suffix_for(prompt))
        else:
            assert self.format is not None
            format_ = self.format
        format_ = with_extra(format_, end=self._extra_end, turn=self._turn, handoff=self._handoff)
        return markers_of(format_, self._may_call)

    def _effort_for(self, prompt: bytes) -> str | None:
        if self.format != _K2:
            return None
        turn = prompt.rpartition(PRESETS[_K2]["turn"][0].encode())[2]
        at, found = max((turn.rfind(f"<{tag}>".encode()), effort) for effort, tag in K2_TAGS.items())
        if at < 0 or b"</ifm|think" in turn[at:]:
            return self._effort
        if self._effort in K2_TAGS and self._effort != found:
            raise ValueError(f"effort={self._effort!r}, but the prompt opens {found} effort. Leave effort out.")
        return self._effort or found

    def _suffix_for(self, prompt: bytes) -> str | None:
        if self.format != "hy" or self._suffix is not None:
            return self._suffix
        return next(reversed(SUFFIXED_THINK.findall(prompt.decode(errors="replace"))), None)


def _own_header(generation_prompt: bytes, markers: Markers) -> tuple[str, ...]:
    """The chat template's assistant header, if the format does not list it."""
    header = generation_prompt[: markers.leading.find(generation_prompt, final=True)[0]]
    if not header.strip() or any(turn in generation_prompt for turn in markers.turn):
        return ()
    return (header.decode(),)
