"""Turn a batch of rows into records, so that no row can bring down another."""

import hashlib
import math
import secrets
import warnings
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from hf_ext.cli.batch.results import Record, make_record
from hf_ext.cli.batch.rows import Row
from hf_ext.generation import Completion
from hf_ext.generation.prompts import encode_prompt
from hf_ext.generation.request import Request
from hf_ext.grammar.errors import GrammarError

_ONE_STEP = 1e-9  # seconds
_RUNS_BEFORE_GROWING = 16  # one long prompt must not slow the whole job, nor each batch pay for a failed attempt
_TOO_BIG = "Out of memory, even alone. Shorten the prompt, or lower --max-new-tokens."


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(error)


class Runner:
    """One process's model. `probe` is a prompt that cannot be at fault, to tell a bad job from a bad row."""

    def __init__(self, model: Any, tokenizer: Any, options: dict[str, Any], seed: int | None, probe: Any) -> None:
        self._model, self._tokenizer, self._options, self._probe = model, tokenizer, options, probe
        self._seed = secrets.randbits(64) if seed is None else seed
        self._most_rows = math.inf
        self._good_runs = 0
        self._settings = settings = self._run_probe().settings
        self._new_tokens, self.batch_size = settings.new_tokens(0), settings.batch_size

    def _run_probe(self) -> Request:
        request = Request(self._model, self._tokenizer, [self._probe], **self._options, max_time=_ONE_STEP)
        request.run(request.batches[0])
        return request

    def __call__(self, rows: list[Row]) -> list[Record]:
        outcomes: dict[int, Completion | str] = {}
        # A batch ends where its longest prompt meets the end of the context, which must not cut the others short.
        groups: dict[int, list[Row]] = {}
        for row in rows:
            try:
                groups.setdefault(self._room(row), []).append(row)
            except (ValueError, TypeError) as error:
                outcomes[row.index] = str(error)
        for room, group in groups.items():
            outcomes |= self._complete(group, room)
        return [make_record(row, outcomes[row.index]) for row in rows]

    def _room(self, row: Row) -> int:
        """How many tokens a row may generate. Raises if the row cannot run."""
        if row.error:
            raise ValueError(row.error)
        length = len(encode_prompt(self._tokenizer, row.prompt, row.line, None, {}).ids)
        return min(self._new_tokens, self._settings.room(length, "The prompt"))

    def _complete(self, rows: list[Row], room: int) -> dict[int, Completion | str]:
        """Generate, halving the batch until it works or one row is to blame."""
        half = (len(rows) + 1) // 2
        if len(rows) <= self._most_rows:
            try:
                return self._generate(rows, room)
            except GrammarError as error:
                problem = str(error)
            except Exception as error:
                if not out_of_memory(error):
                    raise
                problem = _TOO_BIG
            if problem == _TOO_BIG:  # only out here has the traceback let go of the tensors
                self._free_memory(len(rows), half)
            if len(rows) == 1:
                return {rows[0].index: problem}
        return self._complete(rows[:half], room) | self._complete(rows[half:], room)

    def _free_memory(self, tried: int, half: int) -> None:
        clear_device_cache(garbage_collection=True)
        if tried == 1:
            self._run_probe()  # if nothing fits, stop: an error record is final, and the row is not to blame
        else:
            self._most_rows, self._good_runs = float(half), 0
            warnings.warn(f"Out of memory with a batch of {tried}, so trying {half}.", stacklevel=1)

    def _generate(self, rows: list[Row], room: int) -> dict[int, Completion | str]:
        # The seed follows the rows, so it differs between batches, whichever process or run gets them.
        torch.manual_seed(int.from_bytes(hashlib.sha256(f"{self._seed} {rows[0].index}".encode()).digest()[:8]))
        options: dict[str, Any] = self._options | {"max_new_tokens": room, "batch_size": len(rows)}
        request = Request(self._model, self._tokenizer, [row.prompt for row in rows], **options)
        readers = request.run(request.batches[0])
        self._good_runs += 1
        if self._good_runs % _RUNS_BEFORE_GROWING == 0:
            self._most_rows *= 2
        return {row.index: reader.completion() for row, reader in zip(rows, readers, strict=True)}
