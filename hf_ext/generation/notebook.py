"""Show completions and streams in a notebook, with the reasoning folded and all text escaped."""

import json
import time
from collections.abc import Iterable, Sequence

from hf_ext.display import html_safe, terminal_safe
from hf_ext.reasoning.results import Delta, ToolCall

SHOWN = 20  # outputs; a notebook grows slow with thousands
_REDRAW_SECONDS = 0.1
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace"


def card(reasoning: str, content: str, tool_calls: Sequence[ToolCall], notes: Iterable[str | None]) -> str:
    parts = []
    if reasoning.strip():
        body = f'<div style="{_TEXT};opacity:.7">{html_safe(reasoning.strip())}</div>'
        parts.append(f"<details><summary>Reasoning ({len(reasoning):,} characters)</summary>{body}</details>")
    lines = [content, *(f"→ {call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in tool_calls)]
    parts += [f'<div style="{_TEXT}">{html_safe(line)}</div>' for line in lines if line]
    parts.append(f'<div style="font-size:smaller;opacity:.7">{html_safe(" · ".join(filter(None, notes)))}</div>')
    style = "margin:.7em 0;padding-left:.7em;border-left:3px solid rgba(128,128,128,.4)"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def cards(shown: Iterable[str], total: int) -> str:
    return "".join(shown) + (f"<p>… and {total - SHOWN:,} more</p>" if total > SHOWN else "")


def show_live(deltas: Iterable[Delta]) -> None:
    """Read a stream to its end, redrawing one output area as it grows."""
    from IPython.display import display  # only IPython calls this

    rows: dict[int, list[Delta]] = {}

    def drawing() -> dict[str, str]:
        shown, plain = [], []
        for index in sorted(rows)[:SHOWN]:
            own = rows[index]
            plain.append("".join(delta.content for delta in own))
            calls = [call for delta in own for call in delta.tool_calls]
            shown.append(card("".join(d.reasoning for d in own), plain[-1], calls, [own[-1].finish_reason or "…"]))
        return {"text/html": cards(shown, len(rows)), "text/plain": terminal_safe("\n\n".join(plain))}

    handle, drawn = display(drawing(), raw=True, display_id=True), time.monotonic()
    try:
        for delta in deltas:
            rows.setdefault(delta.index, []).append(delta)
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                handle.update(drawing(), raw=True)
                drawn = time.monotonic()
    finally:
        handle.update(drawing(), raw=True)
