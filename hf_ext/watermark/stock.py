"""Tell the tokens that a writer chose from those that many texts have in common.

Under one key, a token has the same score wherever it follows the same context. So what all records of a schema repeat,
or all receipts, moves all their scores one way, and some keys would accuse a large share of them. Such tokens are left
out. The choice depends on the text alone and never on a key, so p-values stay valid.
"""

import re
from typing import NamedTuple

import numpy as np

from hf_ext.watermark.json_text import syntax_and_values

_RUN = 5  # tokens: one and its context, at the default width
# A value's first tokens have little but the schema for a context, and records often begin a value alike.
_FEWEST_OWN_TOKENS = 3  # in a run
_FEWEST_IN_RECORDS = 10  # with fewer, one common value would decide the verdict

# A rough measure of how unusual a run is: the sum over its characters, up to a limit for each token.
_ENOUGH, _MOST_FOR_A_TOKEN = 5.0, 2.0
_ASCII = np.full(128, 1.3)
_ASCII[list(b"0.,:;-()[]{}\"'`*_/")] = 0.4
_ASCII[:33] = 0
_LABEL_LETTER = 0.25
_LABEL = re.compile(r"\b[A-Z]{2,}\b")  # forms and constants are in capitals, which tokenizers cut into many pieces
_STOCK = re.compile(
    r"""(?<![0-9])(?:
          [0-9]{1,2}[-/.][0-9]{1,2}[-/.](?:19|20)?[0-9]{2}    # dates and years
        | (?:19|20)[0-9]{2}(?:[-/][0-9]{2}[-/][0-9]{2}T?)?
        | [0-9]{1,2}:[0-9]{2}(?::[0-9]{2}Z?)?                 # times
        | 1234?5?6?7?8?9?0? | 555                             # what stands in for a number
    )(?![0-9])
    | \.[09][059](?![0-9])                                    # round prices
    | https?://[\w.-]+ | (?<![\w.+-])[\w.+-]++@[\w.-]+        # hosts and mail addresses
    | </?[\w:-]++> | ^[ -]*+[a-z_]++:                          # the names of fields in XML and YAML
    | ([^\w\s])\1+                                            # rules and fences
    """,
    re.VERBOSE | re.MULTILINE,
)


class Scorable(NamedTuple):
    """Flags for each token. `unusual` is a part of `chosen`."""

    chosen: np.ndarray  # no schema dictates it
    unusual: np.ndarray  # nor are other texts likely to have it in this context


def scorable(text: str, offsets: np.ndarray) -> Scorable:
    """`offsets` has each token's first and past-the-last character."""
    syntax, values = syntax_and_values(text)
    own = (by_token(syntax, offsets) == 0) | (by_token(values, offsets) > 0)
    in_records = by_token(syntax | values, offsets) > 0
    chosen = own & (_by_run(own) >= _FEWEST_OWN_TOKENS)
    weights = np.minimum(by_token(_weights(text) * ~syntax, offsets), _MOST_FOR_A_TOKEN)
    unusual = chosen & (_by_run(weights) >= _ENOUGH)
    for flags in (chosen, unusual):
        if np.count_nonzero(flags & in_records) < _FEWEST_IN_RECORDS:
            flags &= ~in_records
    return Scorable(chosen, unusual)


def _weights(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    weights = np.where(codes < 128, _ASCII[codes & 127], _MOST_FOR_A_TOKEN)
    for pattern, weight in ((_LABEL, _LABEL_LETTER), (_STOCK, 0.0)):
        for found in pattern.finditer(text):
            weights[found.start() : found.end()] = weight
    return weights


def by_token(amounts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The sum over each token's characters."""
    totals = np.r_[0, amounts.cumsum()]
    return totals[offsets[:, 1]] - totals[offsets[:, 0]]


def _by_run(amounts: np.ndarray) -> np.ndarray:
    """The sum over each token and those just before it, rounded so that it does not depend on the text before them."""
    totals = np.r_[np.zeros(_RUN), amounts.cumsum()]
    return (totals[_RUN:] - totals[:-_RUN]).round(3)
