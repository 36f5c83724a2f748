"""What people and their programs do to a text. Nothing here is shared with the detector, which has to undo it."""

import json
import random
import re
import textwrap
import unicodedata
from collections.abc import Callable
from pydoc_data.topics import topics as python_manual

from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

Handling = Callable[[str], str]

_WORDS = re.findall(r"[a-z]+", python_manual["types"])


def rendered(text: str) -> str:
    """As copied from a browser, which leaves out a list's numbers and bullets."""
    return re.sub(r"\n{3,}", "\n\n", BeautifulSoup(MarkdownIt().render(text), "html.parser").get_text()).strip()


def stripped(text: str) -> str:
    """As a chat window's copy button gives it: a list keeps its numbers."""
    text = re.sub(r"(?m)^(\s*)[-*+] ", r"\1• ", text)
    return re.sub(r"(?m)^#+ |\*+|`+", "", text)


def curled(text: str) -> str:
    text = re.sub(r"(?<![^\s(\[])'", "‘", re.sub(r'(?<![^\s(\[])"', "“", text))
    return text.replace('"', "”").replace("'", "’").replace("--", "—").replace(" - ", " – ").replace("...", "…")


def wrapped(text: str, width: int = 72) -> str:
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n"))


def broken_at_random(text: str) -> str:
    rng = random.Random(text)
    return re.sub(" ", lambda _: "\n" if rng.random() < 0.1 else " ", text)


def with_odd_spaces(text: str) -> str:
    rng = random.Random(text)
    return re.sub(" ", lambda _: rng.choice(["\xa0", " \u200b", "\u200d ", " ", " ", " "]), text)


def quoted(text: str) -> str:
    return "\n".join(f"> {line}".rstrip() for line in wrapped(text).split("\n"))


def mailed(text: str) -> str:
    return quoted(curled(stripped(text))).replace("\n", "\r\n")


def edited(text: str, share: float) -> str:
    """Replace, insert before or delete so many of the words."""
    rng = random.Random(text)
    words = list(re.finditer(r" ?[^\W\d_]+", text))
    for word in sorted(rng.sample(words, round(share * len(words))), key=lambda word: -word.start()):
        new = " " * word[0].startswith(" ") + rng.choice(_WORDS)
        text = text[: word.start()] + rng.choice([new, f"{new} {word[0].lstrip()}", ""]) + text[word.end() :]
    return text


def _dumped(**options: object) -> Handling:
    return lambda text: json.dumps(json.loads(text), **{"ensure_ascii": False} | options)


_CHARACTERS: dict[str, Handling] = {
    "Non-breaking and zero-width characters": with_odd_spaces,
    "NFD": lambda text: unicodedata.normalize("NFD", text),
    "NFKC": lambda text: unicodedata.normalize("NFKC", text),
}
OF_TEXT: dict[str, Handling] = {
    "Markdown stripped, numbers kept": stripped,
    "Markdown rendered, numbers lost": rendered,
    "Curled quotes and dashes": curled,
    "Wrapped at 72 columns": wrapped,
    "Refilled as one paragraph": lambda text: textwrap.fill(text, 60),
    "A tenth of the spaces made line breaks": broken_at_random,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "Wrapped and quoted in a reply": quoted,
    "Stripped, curled, wrapped, quoted and CRLF": mailed,
    **_CHARACTERS,
}
OF_JSON: dict[str, Handling] = {
    "JSON minified": _dumped(separators=(",", ":")),
    "JSON indented": _dumped(indent=2),
    "JSON ASCII-escaped": _dumped(ensure_ascii=True),
    **_CHARACTERS,
}
EDITS: dict[str, Handling] = {
    "A tenth of the words edited": lambda text: edited(text, 0.1),
    "A quarter of the words edited": lambda text: edited(text, 0.25),
}
