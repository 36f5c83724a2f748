"""Steer a row so that its output ends valid within the length limit."""

from collections.abc import Callable

from hf_ext.grammar.row import GrammarRow, Row


def steered(row: GrammarRow, limit: int, on_steer: Callable[[tuple[int, ...]], None]) -> Row:
    """Wrap a fresh row whose output may have `limit` tokens, EOS included.

    `on_steer` gets the tokens generated so far when steering first narrows what may follow them.
    """
    raise NotImplementedError("close_at_limit is not available yet.")
