"""A record: one row's result, as a line of the output."""

import json
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]


def encode(record: Record) -> bytes:
    return f"{_as_json(record)}\n".encode()


def _as_json(record: Record) -> str:
    try:
        return json.dumps(record, allow_nan=False)
    except ValueError:  # 1e999 is JSON, but Python would write it as Infinity, which is not
        pieces = json.dumps(record).replace("\\\\", "\\u005c").replace('\\"', "\\u0022").split('"')
        pieces[::2] = [piece.replace("Infinity", "1e999").replace("NaN", "null") for piece in pieces[::2]]
        return '"'.join(pieces)  # the odd pieces are the strings


@dataclass
class Tally:
    """Counts records. An answer that the length limit left invalid is both cut off and failed."""

    rows: int = 0
    valid: int = 0
    cut_off: int = 0
    failed: int = 0
    overruled: int = 0  # rows that are valid all the same
    unmarked: int = 0  # rows with an answer in which the watermark cannot be found
    to_retry: int = 0  # failed rows that resuming tries again
    with_media: int = 0
    partly_read: int = 0
    tokens: int = 0
    first_failure: str = ""

    def add(self, record: Record) -> None:
        cut_off = record.get("finish_reason") == "length" and not record["valid"]
        self.rows += 1
        self.valid += not (cut_off or record["error"])
        self.cut_off += cut_off
        self.overruled += bool(record.get("overruled") and not record["error"])
        self.to_retry += bool(record.get("retry"))
        self.with_media += bool(record.get("media"))
        self.partly_read += bool(record.get("unread_pages"))
        answers = record.get("choices", [record])
        self.tokens += sum(answer.get("num_tokens", 0) for answer in answers)
        self.unmarked += any(answer.get("watermarked") is False for answer in answers)
        if record["error"]:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"
