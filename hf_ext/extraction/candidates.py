"""The spans of one window that a field might take."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from hf_ext.engine.token_tree import Node
from hf_ext.extraction.asking import Asking, Speller, both, logprob
from hf_ext.extraction.fields import Field
from hf_ext.extraction.passage import Passage
from hf_ext.extraction.search import Quoting, Search
from hf_ext.sources import Stretch

_SHORTLIST, _SHORTLIST_LATER = 4, 2  # spans kept for a value or a list's first item, and for each later item
_HOPELESS, _LIST_ENDS = -8.0, -6.0  # log-probabilities
_PARTS = re.compile(r"\w.*(,\s|,[^\W\d]|\n).*\w", re.DOTALL)
_IN_PARTS = 0.03  # the share of the probability from which a field counts as having several parts


@dataclass(frozen=True)
class Proposal:
    span: Stretch
    quoting: Quoting
    subject: Stretch  # what to ask the model about, to learn what kind of thing the span is
    opens: float = 0.0  # the log-probability of a value, as against null or an empty list
    goes_on: float = 0.0  # that of the list not ending before this item
    has_parts: bool = False  # the model reads this field as made of several parts, as an address is


class Proposer:
    """`node` is where the model's answer begins."""

    def __init__(self, speller: Speller, passage: Passage, node: Node, field: Field) -> None:
        self._speller, self._passage, self._field = speller, passage, field
        self._key = speller.after(node, f'{{"{field.key}":')

    def propose(self) -> Asking[list[Proposal]]:
        is_list = self._field.array is not None
        opening = self._odds(self._key, *((' ["', " []") if is_list else (' "', " null")))
        opens, proposals = yield from both(opening, self._items() if is_list else self._value())
        return [replace(proposal, opens=opens) for proposal in proposals]

    def _odds(self, node: Node, text: str, other: str) -> Asking[float]:
        """The log-probability of `text`, given that it or `other` comes next."""
        own, others = (self._speller.questions(node, each, may_run_on=True) for each in (text, other))
        yield own + others
        return float(logprob(own) - np.logaddexp(logprob(own), logprob(others)))

    def _value(self) -> Asking[list[Proposal]]:
        passage, search = self._passage, Search(self._speller, self._passage, self._speller.after(self._key, ' "'))
        found = yield from search.run(self._field.shape, [])
        proposals = self._shortlist(found, _SHORTLIST, per_start=2)
        in_parts = [span for span in found if _PARTS.search(passage.text[span.start : span.end])]
        if not in_parts or not passage.is_laid_out or passage.listed(self._field.shape) is not None:
            return proposals
        if np.logaddexp.reduce([found[s].score for s in in_parts]) < math.log(_IN_PARTS) + np.logaddexp.reduce(
            [q.score for q in found.values()]
        ):
            return proposals
        core = max(in_parts, key=lambda span: found[span].score)
        yield from search.add_lines_around(core)
        blocks = [s for s in found if s.overlaps(core) and passage.begins_line(s.start) and passage.ends_line(s.end)]
        proposals += [Proposal(s, found[s], core) for s in blocks if s not in (other.span for other in proposals)]
        return [replace(p, subject=core if p.span.overlaps(core) else p.span, has_parts=True) for p in proposals]

    def _items(self) -> Asking[list[Proposal]]:
        """Follow the list that the model would write, and keep the runners-up for each place in it."""
        passage, proposals = self._passage, dict[str, Proposal]()
        begun, listed, goes_on = ' ["', list[Stretch](), 0.0
        found = yield from Search(self._speller, passage, self._speller.after(self._key, begun)).run(
            self._field.shape, []
        )
        while best := self._shortlist(found, _SHORTLIST_LATER if listed else _SHORTLIST, per_start=1, bias=goes_on):
            for proposal in (replace(proposal, goes_on=goes_on) for proposal in best):
                earlier = proposals.get(text := passage.written(proposal.span))
                if earlier is None or earlier.quoting.score + earlier.goes_on < proposal.quoting.score + goes_on:
                    proposals[text] = proposal
            if best[0].quoting.score + goes_on < _LIST_ENDS:
                break
            listed += [best[0].span, *passage.mentions(best[0].span)]
            begun += passage.written(best[0].span)
            comma = self._odds(self._speller.after(self._key, begun), '",', '"]')
            begun += '", "'
            search = Search(self._speller, passage, self._speller.after(self._key, begun))
            goes_on, found = yield from both(comma, search.run(self._field.shape, listed))
        return list(proposals.values())

    def _shortlist(self, found: dict[Stretch, Quoting], size: int, per_start: int, bias: float = 0.0) -> list[Proposal]:
        """Best first. A field that must have a value keeps its best, however unlikely."""
        kept: dict[str, Proposal] = {}
        for span in sorted(filter(self._passage.says_anything, found), key=lambda span: -found[span].score):
            is_needed = not kept and not self._field.may_be_absent and not bias
            if len(kept) == size or (found[span].score + bias < _HOPELESS and not is_needed):
                break
            if sum(other.span.start == span.start for other in kept.values()) < per_start:
                kept.setdefault(self._passage.written(span), Proposal(span, found[span], span))
        return list(kept.values())
