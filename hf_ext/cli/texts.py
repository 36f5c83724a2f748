"""Read the small text files that flags name: texts to test, and lists of labels."""

import io
import re
import sys
from pathlib import Path

from hf_ext.jobs.text_files import as_text, is_text, undecodable
from hf_ext.watermark.keys import looks_like_key

QUOTED = re.compile(r'"((?:[^"]|"")*)"')  # a cell of a CSV file


def shown(name: str) -> str:
    return "standard input" if name == "-" else name.replace("\n", "\\n")


def read_text(name: str, encoding: str | None) -> str:
    """A file or standard input, without its byte-order mark and with LF line ends, as a model writes it."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    if not is_text(text := as_text(io.BufferedReader(io.BytesIO(data)), encoding).read()):
        raise ValueError(f"{shown(name)} is {undecodable(encoding)}")
    return text


def label_lines(name: str, encoding: str | None) -> list[str]:
    """The lines that are not blank, without their outer spaces."""
    text = read_text(name, encoding)
    if looks_like_key(name, text):  # a report or an error would show it as a label
        raise ValueError(f"{shown(name)} looks like a key, not a list of labels. A key goes with --key-file.")
    # Files that were joined keep their byte-order marks.
    return list(filter(None, (line.removeprefix("\ufeff").strip() for line in text.split("\n"))))


def unquoted(line: str) -> str:
    """A spreadsheet quotes a label that holds a comma or a quotation mark."""
    cell = QUOTED.fullmatch(line)
    return line if cell is None else cell[1].replace('""', '"').strip()
