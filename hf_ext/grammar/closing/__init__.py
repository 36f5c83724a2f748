"""Steer a row so that its output ends valid within the length limit.

`source` and `outline` read a grammar, and `phrases` draws short texts from it. `search` tries those on a matcher, and
with the reasoning's `preface` that makes a `plan`. `steering` keeps one for each row, and near the limit `narrowing`
forbids the tokens after which none would fit.
"""

from collections.abc import Callable

from hf_ext.grammar.closing.steering import SteeredRow
from hf_ext.grammar.row import GrammarRow, Row


def steered(row: GrammarRow, limit: int, on_steer: Callable[[tuple[int, ...]], None]) -> Row:
    """Wrap a fresh row whose output may have `limit` tokens, EOS included.

    `on_steer` gets the tokens generated so far when steering first narrows what may follow them.
    """
    return SteeredRow(row, limit, on_steer)
