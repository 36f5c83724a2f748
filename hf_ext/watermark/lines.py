"""Undo what mail programs and editors do to lines."""

import re
from itertools import pairwise

from hf_ext.watermark.rewriting import Edit, Guess, Rewritten

_REPLY_MARKS = re.compile(r"^ {0,3}>(?: ?>)* ?", re.MULTILINE)
_LINE = re.compile(r"[^\n]+")
_BLOCK_START = re.compile(r"\s*(?:(?:[-*+•◦▪]|[0-9]{1,3}[.)]|#{1,6})\s|[|}\]\"]\s*$|\||```|\*\*[^*]+\*\*:?\s*$)")
_BLOCK_END = re.compile(r"\s*(?:#{1,6}\s|\||```)")
_CODE = re.compile(r"^(?: {4}|\t)(?!\s*[-*+] )|[={}]|;$|\w\(|```|^(?:import|from [\w.]+ import|return) ")
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}|[^\\W\\d_][-—][^\\W\\d_]")
_NARROWEST = 40  # columns
_RUN_ON = re.compile(
    r"""(?<=[.!?:*])[ ]+(?=[-*][ ]|[0-9]{1,2}\.[ ]|\#{1,6}[ ])    # a marker after a sentence
    | (?<=\w)[ ]+(?=[-*][ ](?:\*\*|[A-Z][a-z]+[ ][a-z]))            # or between phrases
    | (?<=[.!?:,*])[ ][ ](?=[^\s\#])                                 # but not before a comment in code
    """,
    re.VERBOSE,
)


def is_code(line: str) -> bool:
    return bool(_CODE.search(line))


def unquote(text: Rewritten) -> list[Guess]:
    """A reply's marks are on all its lines, and a model's own quotation is a few lines of its text."""
    marked, lines = len(_REPLY_MARKS.findall(text.text)), len(_LINE.findall(text.text))
    return [Guess(0.9 if 2 * marked > lines else 0.6, text.sub(_REPLY_MARKS, ""))]


def unwrap(text: Rewritten) -> list[Guess]:
    """Join the lines of each paragraph."""
    lines = [line for line in _LINE.finditer(text.text) if line[0].strip()]
    breaks = [
        (above, below)
        for above, below in pairwise(lines)
        if below.start() == above.end() + 1
        and not (_BLOCK_START.match(below[0]) or is_code(above[0]) or is_code(below[0]))
    ]
    within_sentences = [(above, below) for above, below in breaks if _goes_on(above[0].rstrip(), below[0].lstrip())]
    if not within_sentences:  # perhaps each sentence was given a line
        return [Guess(0.3, text.edited(_joint(*pair) for pair in breaks if pair[0][0].rstrip()[-1] in ".!?"))]

    width = max(_NARROWEST, *(len(above[0].rstrip()) for above, _ in within_sentences))

    def is_full(above: re.Match[str], below: re.Match[str]) -> bool:
        return len(above[0]) + 1 + len(below[0].split(None, 1)[0]) > 0.9 * width

    # Verse has lines of any length, and so has text that was broken at random.
    if sum(is_full(*pair) for pair in within_sentences) < 0.7 * len(within_sentences):
        return [Guess(0.5, text.edited(_joint(*pair) for pair in breaks if not _BLOCK_END.match(pair[0][0])))]
    certain = {above.start() for above, _ in within_sentences}
    return [Guess(0.85, text.edited(_joint(*pair) for pair in breaks if pair[0].start() in certain or is_full(*pair)))]


def _goes_on(above: str, below: str) -> bool:
    return (above[-1].isalnum() or above[-1] in ",;-，、") and below[0].isalpha() and not below[0].isupper()


def _joint(above: re.Match[str], below: re.Match[str]) -> Edit:
    """Lines are broken at a space, but also after a hyphen, and anywhere in a script that has no spaces."""
    before, after = above[0].rstrip(), below[0].lstrip()
    unspaced = any(_UNSPACED.fullmatch(before[-size:] + after[0]) for size in (1, 2))
    return Edit(above.start() + len(before), below.end() - len(after), "" if unspaced else " ")


def part_paragraphs(text: Rewritten) -> list[Guess]:
    """Where line breaks became spaces, they left two spaces or a list's marker in the middle of a line."""
    lines = _LINE.findall(text.text)
    if 2 * sum(map(is_code, lines)) > len(lines):
        return []
    counts_breaks = ".  " in text.text or ":  " in text.text  # each became a space of its own

    def line_break(found: re.Match[str]) -> str:
        is_single = found[0] == " " and (counts_breaks or text.text[found.end()] in "-*")
        return "\n" if is_single else "\n\n"

    return [Guess(0.6, text.sub(_RUN_ON, line_break))]
