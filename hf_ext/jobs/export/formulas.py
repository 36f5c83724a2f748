"""Keep a spreadsheet from running the text of a CSV file. An apostrophe before a formula makes it text."""

import re

_BREAKS = ",;\t\r\n"  # where a spreadsheet may split a line, whichever separator the file has
# Spreadsheets skip spaces and control characters first, and some read the full-width signs as the usual ones.
_FORMULA = re.compile(r"[\s\x00-\x1f]*[=+\-@＝＋－＠]")
_NO_OPERAND = re.compile(r"[\s=+\-@]*")
_NUMBER = re.compile(r"\s*[+-][$€£¥]?[.,]?[0-9][0-9.,' \xa0\u202f]*([eE][+-]?[0-9]+)? ?[%$€£¥]?\s*")
_PHONE = re.compile(r"\s*\+ ?\(?[0-9][0-9 ()./\-\xa0]*( ?(x|ext\.?) ?[0-9]+)?\s*")
# Inside a cell, a sign is common in prose: the bullet of a list, or a mention after a comma. With a space beside it,
# it can do harm only if a function or another program is called later in the line.
_INNER_FORMULA = re.compile(r'[ "\x00-\x08]*[=＝]|"*[+\-@＋－＠](?! )')
_SPACED_SIGN = re.compile(r'[ "]*[+\-@＋－＠]')
_CALL = re.compile(r"\w\(|\|[^|]*!")


def guarded(text: str, separator: str) -> str:
    """Opened with another separator, a file splits inside its cells, so what follows such a place is guarded too."""
    breaks = _BREAKS.replace(separator, "")
    if not re.search(r"[=+\-@＝＋－＠]", text):
        return text
    pieces = re.split(f"([{breaks}])", text)
    calls = False  # whether one comes later in the line
    for place in range(len(pieces) - 1, 0, -2):
        piece = pieces[place]
        calls = calls or _CALL.search(piece) is not None
        begins_formula = _INNER_FORMULA.match(piece) or (calls and _SPACED_SIGN.match(piece))
        if begins_formula and (calls or not _is_harmless(piece)):
            pieces[place] = f"'{piece}"
        calls = calls and pieces[place - 1] not in "\r\n"
    return "'" * bool(_FORMULA.match(text) and not _is_harmless(text)) + "".join(pieces)


def unguarded(text: str, separator: str) -> str:
    """The text that `guarded` would have turned into this, or else this itself."""
    bare = re.sub(f"(?<![^{_BREAKS}])'(?=[\\s\\x00-\\x1f\"']*[=+\\-@＝＋－＠])", "", text)
    return bare if guarded(bare, separator) == text else text


def _is_harmless(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in (_NO_OPERAND, _NUMBER, _PHONE))
