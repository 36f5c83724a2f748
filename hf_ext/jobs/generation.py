"""`hf-ext generate`'s work on rows."""

import dataclasses
import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from hf_ext.api.arguments import Arguments
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.routes import Router
from hf_ext.grammar.grammar import needs_source, quoting
from hf_ext.jobs.chats import RowPrompt
from hf_ext.jobs.records import Record
from hf_ext.jobs.rows import InputRow
from hf_ext.options.request import Request
from hf_ext.results import Completion
from hf_ext.tokens.chats import TokenizerOrProcessor
from hf_ext.watermark import GumbelWatermark
from hf_ext.wording import for_command

_SCORES: tuple[str, ...] = ("token_ids", "logprobs", "top_logprobs", "confidence")


class Generation:
    """A `Method` whose items are a row's requests: one, unless the row asks for several samples."""

    memory_advice = "Shorten the prompt, or lower --max-new-tokens."

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: TokenizerOrProcessor,
        probe: RowPrompt,
        *,
        options: dict[str, Any],
        seed: int | None,
    ) -> None:
        self._model = model
        self._arguments, self._probe = Arguments(model, tokenizer, **options), probe
        self._seed = secrets.randbits(63) if seed is None else seed
        self._prefixes = PrefixCache()
        self._options = options
        if needs_source(options["grammar"]):  # the probe may have no span that a quote could be
            self._probe = _request(probe, {"grammar": None})
        self.batch_size = self._arguments.engine_options.batch_size

    def probe(self) -> None:
        """One token of free text shows that the model runs, after reading the request has checked the options."""
        [request] = self._arguments.read(self._probe, 0, 0, lambda: self._seed)
        controls = dataclasses.replace(request.options.controls, grammar=None)
        requests = [
            dataclasses.replace(request, options=dataclasses.replace(request.options, controls=controls), limit=1)
        ]
        list(self._arguments.router(requests).run(requests))

    def read(self, rows: list[InputRow]) -> list[list[Request] | str]:
        self._arguments = self._arguments.afresh()
        derive = functools.cache(lambda label: self._options["watermark"].derive(label))  # so that rows share options
        return [self._read(row, derive) for row in rows]

    def _read(self, row: InputRow, derive: Callable[[str], GumbelWatermark]) -> list[Request] | str:
        # The noise follows the row's place in the input, whichever batch, process or run gets it.
        seed = self._seed
        if isinstance(row.prompt, dict):  # its further samples would have the places of the next rows
            seed = int(np.random.SeedSequence([seed, row.index]).generate_state(1, np.uint64)[0]) >> 1
        try:
            own: dict[str, Any] = {} if row.key_label is None else {"watermark": derive(row.key_label)}
            own |= {} if row.quoted is None else {"grammar": quoting(self._options["grammar"], row.quoted)}
            return self._arguments.read(_request(row.prompt, own), row.line, row.index, lambda: seed)
        except (ValueError, TypeError) as error:
            return for_command(error)
        except (AttributeError, LookupError, RuntimeError) as error:
            if not isinstance(row.prompt, dict):
                raise
            return f'A field of the row\'s "body" has a value of the wrong kind: {error!r}'

    def run(self, items: list[list[Request]], batch_size: int) -> Iterator[tuple[int, Record]]:
        owned = [(place, request) for place, item in enumerate(items) for request in item]
        requests = [dataclasses.replace(request, index=index) for index, (_, request) in enumerate(owned)]
        options = dataclasses.replace(
            self._arguments.engine_options, batch_size=batch_size, prefix_cache=self._prefixes, in_order=True
        )
        done: dict[int, dict[int, Completion]] = defaultdict(dict)
        for index, completion in Router(self._model, requests, options).run(requests):
            place = owned[index][0]
            done[place][index] = completion
            if len(done[place]) == len(items[place]):
                choices = [record_of(completion) for _, completion in sorted(done.pop(place).items())]
                yield place, choices[0] | ({"choices": choices} if len(choices) > 1 else {})

    def failure(self, error: str) -> Record:
        asked = _SCORES if self._options["logprobs"] is not None else ()
        asked += ("quotes",) if needs_source(self._options["grammar"]) else ()
        return record_of(Completion(error=error)) | {"finish_reason": "error"} | dict.fromkeys(asked)

    def free_memory(self) -> None:
        self._prefixes.clear()


def record_of(completion: Completion) -> Record:
    fields = {
        "content": completion.content,
        "reasoning": completion.reasoning,
        "finish_reason": completion.finish_reason,
        "stop_string": completion.stop_string,
        "num_tokens": len(completion.token_ids),
        "valid": completion.valid,
        "error": completion.error,
        "parsed": completion.parsed,
    }
    if completion.tool_calls:
        fields["tool_calls"] = [dataclasses.asdict(call) for call in completion.tool_calls]
    if completion.logprobs is not None:
        fields |= {name: getattr(completion, name) for name in _SCORES}
    if completion.overruled:
        fields["overruled"] = completion.overruled
    if completion.watermarked is not None:
        fields["watermarked"] = completion.watermarked
    if completion.quotes is not None:
        fields["quotes"] = completion.quotes
    return fields


def _request(prompt: RowPrompt | None, options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, dict):
        return prompt | options
    return {"prompt" if isinstance(prompt, str) else "messages": prompt} | options
