"""What the splitter and streams return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A complete call of a known tool, whose `arguments` fit that tool's schema."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Delta:
    """What one output gained since its last delta.

    Attributes:
        index: Which output this is, as numbered in `generate()`'s result.
        reasoning: New reasoning text.
        content: New answer text.
        tool_calls: Calls that have just become complete.
        finish_reason: Set on an output's last delta from `stream()`; otherwise `None`.
    """

    index: int = 0
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None
