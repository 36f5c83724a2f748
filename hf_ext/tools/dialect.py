"""A format together with the place that its calls take in the output."""

from typing import Literal, NamedTuple

from hf_ext.reasoning.formats import PRESETS, preset
from hf_ext.reasoning.machine import Machine, Markers, Section, markers_of
from hf_ext.tools.format import ToolFormat, fixed_texts
from hf_ext.wording import Term, Wording

_CHANNEL_FORMATS = [name for name, fields in PRESETS.items() if "routes" in fields]


class Dialect(NamedTuple):
    """How calls are written after one prompt.

    Attributes:
        channels: Set if each call is a message of this channel format, and not part of the answer.
        start: With channels, what the output begins with: a turn marker, a header, or the body of a message.
    """

    format: ToolFormat
    channels: Markers | None = None
    start: Literal["turn", "header", "reasoning", "content"] = "header"

    @property
    def texts(self) -> list[str]:
        """The fixed text of calls and of the messages around them."""
        markers = self.channels
        framing = () if markers is None else (*markers.all, *markers.turn, *markers.headers)
        return [*fixed_texts(self.format), *(text.decode() for text in framing)]


def _is_message(format_: ToolFormat, markers: Markers) -> bool:
    machine = Machine(markers)
    return machine.markers.channels and any(
        piece.section is Section.RAW for piece in machine.feed((format_.begin[0] + format_.call[0]).encode())[:1]
    )


def dialect_after(format_: ToolFormat, machine: Machine | None, prompt: bytes) -> Dialect:
    """`machine` is the reasoning machine as `prompt` leaves it."""
    if machine is None or not _is_message(format_, machine.markers):
        if names := [name for name in _CHANNEL_FORMATS if _is_message(format_, markers_of(preset(name)))]:
            keywords = " or ".join(f'reasoning="{name}"' for name in names)
            choices = Term(keywords, " or ".join(f"--reasoning {name}" for name in names))
            raise ValueError(Wording("These tool calls are read from the model's channels. Pass ", choices, "."))
        return Dialect(format_)
    markers = machine.markers
    if machine.section is Section.RAW or (machine.between_messages and machine.held.strip()):
        raise ValueError(
            "The prompt ends inside a message's header or a tool call, where calls cannot be enforced. "
            "End it before the header, and use tool_choice= to ask for a call."
        )
    if machine.between_messages:
        return Dialect(format_, markers, "turn" if prompt.endswith(markers.end) else "header")
    return Dialect(format_, markers, "reasoning" if machine.thinking else "content")
