"""Cut a text into the chunks that a quote may not split."""

import regex

# In these scripts no space shows where a word ends, or particles are joined to names. Each character is a chunk.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
_RUN = rf"{LETTER}[{LETTER}\p{{M}}]*+"
_IN_WORD = r"[_\u00ad\u200c\u200d]"
_IN_NUMBER = r"(?<=\d)(?:\.(?=\d)|,(?=\d{1,3}(?!\d))|['’\u00a0\u202f](?=\d{3}(?!\d)))"
_IN_CODE = r"(?<=\d)(?:[-/]|:(?=\d))|[-/](?=\d)"  # 28/02/2018, 22:55, 419060-A

_WORDS, _PARTS = (
    regex.compile(rf"{_RUN}(?:(?:{joints}){_RUN})*+|\s|\X", regex.VERSION1)
    for joints in (f"{_IN_WORD}|{_IN_NUMBER}|{_IN_CODE}", f"{_IN_WORD}|{_IN_NUMBER}")
)


def chunks(text: str, split_codes: bool = False) -> list[str]:
    """Words, numbers, and single other characters. A date or a code is one chunk, unless `split_codes`."""
    return (_PARTS if split_codes else _WORDS).findall(text)
