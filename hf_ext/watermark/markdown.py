"""Put back the Markdown that rendering takes out. Models write few styles of it, so a guess is often right."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from hf_ext.watermark.lines import is_code
from hf_ext.watermark.rewriting import Edit, Guess, Rewritten

_BULLET = re.compile(r"(?<![^\n\t ])[•◦▪‣●][ \t]*")
_TAB_AFTER_NUMBER = re.compile(r"(?<=[0-9]\.)\t")
_BOLD = re.compile(r"\*\*[^*\n]+\*\*")
_LINE = re.compile(r"^(?P<indent>[ \t]*+)(?P<marker>(?:[0-9]{1,3}[.)]|[-*+]) )?(?P<text>\S[^\n]*)", re.MULTILINE)
_TITLE = re.compile(r"[^\W\d_][^:.!?]{0,70}(?=:(?: |$))")
_PHRASE = re.compile(r"[^\W\d_a-z][^.!?,;{}=]{0,60}")  # a short line that is no sentence
_STEP = re.compile(r"\w+ [0-9]+: ")
_MOST_WORDS_BEFORE_A_COLON = 4  # with more, a line leads up to a list and is no heading

# The chance of each marker: in a list whose items have titles, and in another.
_MARKERS = {"{}. ": (0.55, 0.3), "- ": (0.2, 0.25), "* ": (0.05, 0.2)}


@dataclass(frozen=True)
class _Line:
    found: re.Match[str]
    is_heading: bool
    is_item: bool  # of a list, if the lines around it are too

    @property
    def title(self) -> re.Match[str] | None:
        return _TITLE.match(self.found["text"])


def _lines(text: str) -> list[_Line]:
    found = [line for line in _LINE.finditer(text) if not is_code(line[0])]
    lines: list[_Line] = []
    for number, line in enumerate(found):
        words, around = line["text"], found[max(number - 1, 0) : number + 2]
        touching = [other for other in around if line.start() == other.end() + 1 or other.start() == line.end() + 1]
        if line["marker"] or line is found[-1] or not _PHRASE.fullmatch(words):
            is_heading = False
        elif words.endswith(":"):
            is_heading = len(words.split()) <= _MOST_WORDS_BEFORE_A_COLON
        else:  # phrases that touch are a list
            in_list = any(not other["marker"] and _PHRASE.fullmatch(other["text"].rstrip(".")) for other in touching)
            is_heading = bool(_STEP.match(words)) or not (in_list or _TITLE.match(words))
        may_be_item = not (line["marker"] or is_heading or words.endswith(":"))
        lines.append(_Line(line, is_heading, may_be_item and bool(touching or _TITLE.match(words))))
    return lines


def restore_markers(text: Rewritten) -> list[Guess]:
    """A list loses its numbers or bullets, or gets typographic ones."""
    if _BOLD.search(text.text):
        return []
    if _BULLET.search(text.text):
        text = text.sub(_TAB_AFTER_NUMBER, " ")
        return [Guess(0.55, text.sub(_BULLET, "- ")), Guess(0.35, text.sub(_BULLET, "* "))]
    lines = _lines(text.text)
    runs = (list(run) for is_item, run in groupby(lines, lambda line: line.is_item) if is_item)
    lists = [run for run in runs if len(run) > 1]
    items = [(number, line) for run in lists for number, line in enumerate(run, 1)]
    if len(items) <= sum(bool(line.found["marker"]) for line in lines):
        return [Guess(0.9, text.sub(_TAB_AFTER_NUMBER, " "))]
    lacks_titles = 2 * sum(bool(line.title) for _, line in items) < len(items)
    return [
        Guess(
            chances[lacks_titles], text.edited(Edit(*line.found.span("indent"), marker.format(n)) for n, line in items)
        )
        for marker, chances in _MARKERS.items()
    ]


def restore_bold(text: Rewritten) -> list[Guess]:
    """Headings, and the titles of a list's items. The colon after a title may be bold or not."""
    if _BOLD.search(text.text):
        return []
    lines = _lines(text.text)

    def edits(after_title: str) -> Iterator[Edit]:
        for line in lines:
            start, end = line.found.span("text")
            if line.is_heading:
                yield from (Edit(line.found.start(), start, "**"), Edit(end, end, "**"))
            elif (title := line.title) and (line.found["marker"] or start + title.end() + 1 < end):
                colon = start + title.end()
                yield from (Edit(start, start, "**"), Edit(colon, colon + 1, after_title))

    return [Guess(chance, text.edited(edits(style))) for style, chance in (("**:", 0.5), (":**", 0.18))]
