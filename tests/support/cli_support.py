"""Run the command in this process, on saved tiny models."""

import contextlib
import io
import json
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from support import small_tokenizer, tiny_model

from hf_ext.cli import main

KEY = 8811223344556677889
CONTEXT = 160


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def save_model(folder, seed=0, context=CONTEXT):
    tokenizer = small_tokenizer()
    tokenizer.save_pretrained(folder)
    tiny_model(tokenizer, seed=seed, max_position_embeddings=context).save_pretrained(folder)
    return folder


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["hf-ext", *map(str, arguments)]),
        mock.patch.object(warnings, "formatwarning"),  # only so that it is put back
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stopped:
            return Ran(stopped.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("main() must exit")


def assert_refused(ran, words, status=1):
    assert (ran.status, ran.out) == (status, ""), ran.err
    assert ran.err.startswith("error: ") and ran.err.count("\n") == 1 and words in ran.err, ran.err


def job_on(folder):
    """A function that runs a short job on this model."""
    files = "--model", folder, "--output", "out.jsonl", "--max-new-tokens", 4
    return lambda source, *arguments: command("generate", *files, "--input", source, *arguments)


def write_rows(rows, path="in.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def numbered(count):
    return [{"id": i, "prompt": f"Say {i}" + " again" * (i % 3)} for i in range(count)]


def read_records(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
