"""From a client's body to our requests, under the options of the server's owner."""

import dataclasses
import secrets
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedModel

from hf_ext.api.arguments import Arguments
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.routes import Router
from hf_ext.options.request import Request
from hf_ext.options.settings import PromptTooLong
from hf_ext.reasoning.template import template_text
from hf_ext.server.bodies import MOST_OUTPUTS, Body, ChatBody, TextBody, read_messages
from hf_ext.server.errors import Refusal
from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of
from hf_ext.wording import for_server

_NOT_FOR_SERVERS = ("streamer", "custom_generate", "progress", "continuous_batching_config", "cache", "past_key_values")
_KNOWN = {*vars(GenerationConfig()), "assistant_model", "assistant_tokenizer", "tokenizer", "synced_gpus"}
_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192, "xhigh": 32768}  # reasoning tokens
_PROBE = {"prompt": "Hello 1", "seed": 0}
_MISTAKES = (ValueError, TypeError, LookupError, AttributeError, RecursionError)  # which the library raises for JSON
_LEAST_RANDOMNESS = 0.1  # for a temperature or a top_p, below which sampling is all but greedy


class ClientCall(NamedTuple):
    body: Body
    router: Router
    requests: list[Request]


class BodyReader:
    """Building one checks the owner's options."""

    def __init__(self, model: PreTrainedModel, tokenizer: TokenizerOrProcessor, options: dict[str, Any]) -> None:
        for name in options.keys() & _NOT_FOR_SERVERS:
            raise ValueError(f"{name}= does not apply to a server. Leave it out.")
        self._model, self._tokenizer, self._owns_cache = model, tokenizer, "prefix_cache" not in options
        self._options: dict[str, Any] = {"prefix_cache": PrefixCache()} | options
        self._arguments = Arguments(model, tokenizer, **self._options)
        self.batch_size = self._arguments.engine_options.batch_size
        requests = self._arguments.requests([_PROBE])
        self._arguments.router(requests)
        self._owners = requests[0].options
        for name in self._owners.settings.kwargs.keys() - _KNOWN:
            raise ValueError(f"serve() has no option {name}=. It takes generate()'s keywords.")
        if len(requests) > 1 or self._owners.settings.beams > 1:
            raise ValueError("A server's clients choose n, and it runs no beams. Pass num_beams=1 and no samples.")

    def close(self) -> None:
        if self._owns_cache:
            self._options["prefix_cache"].clear()

    def read(self, body: Body) -> ClientCall:
        # A seed of our own, since one from torch's generator would disturb a training run.
        seed = {"seed": secrets.randbits(63)} if body.seed is None and self._options.get("seed") is None else {}
        fields = {"model": ""} | self._fields(body) | seed
        try:
            arguments = self._arguments.afresh()
            requests = [self._capped(request) for request in arguments.requests([fields])]
            options = dataclasses.replace(arguments.engine_options, in_order=True)
            return ClientCall(body, Router(self._model, requests, options), requests)
        except _MISTAKES as error:
            name = self._at_fault(fields)
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            raise Refusal(f"{name}: {for_server(error)}", name, code=code) from None

    def _at_fault(self, fields: dict[str, Any]) -> str:
        """The first field that fails on a prompt which cannot be to blame, or else the prompt's."""
        prompt, tried = "messages" if "messages" in fields else "prompt", dict(_PROBE)
        for name in fields:
            tried |= {} if name == prompt else {name: fields[name]}
            try:
                self._arguments.afresh().requests([tried])
            except _MISTAKES:
                return name
        return prompt

    def _fields(self, body: Body) -> dict[str, Any]:
        """A null, or an empty list, would turn off one of the owner's options."""
        fields = {name: value for name, value in body if value not in (None, [], {}) and name != "messages"}
        controls, is_marked = self._owners.controls, self._owners.watermark is not None
        for name in ("temperature", "top_p"):
            if is_marked and fields.get(name, 1) < _LEAST_RANDOMNESS:
                raise Refusal(f"This server marks its text, which needs a {name} of {_LEAST_RANDOMNESS} or more.", name)
        if fields.get("response_format") == {"type": "text"}:
            del fields["response_format"]
        if "tools" not in fields and controls.toolbox is None:
            fields.pop("parallel_tool_calls", None)
        for name in fields.keys() & {"response_format", "tools"} if controls.grammar is not None else ():
            raise Refusal(f"This server has a grammar of its own. Leave out {name}.", name)
        if "logit_bias" in fields and self._options.get("sequence_bias"):
            raise Refusal("This server has a bias of its own. Leave out logit_bias.", "logit_bias")
        if stop := fields.pop("stop", None):
            fields["stop"] = [*([stop] if isinstance(stop, str) else stop), *map(bytes.decode, controls.stops)]
        if isinstance(body, TextBody):
            several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
            if (len(body.prompt) if several else 1) * (body.n or 1) > MOST_OUTPUTS:
                raise Refusal(f"The number of prompts times n is past the limit of {MOST_OUTPUTS}.", "n")
        if isinstance(body, ChatBody):
            fields["messages"] = read_messages(body.messages, controls.reasoning.field)
            if (effort := fields.pop("reasoning_effort", None)) is not None:
                fields |= self._effort(effort, body.max_completion_tokens or body.max_tokens)
        return fields

    def _effort(self, effort: str, limit: int | None) -> dict[str, Any]:
        """The template's own setting if it has one, or else a budget, which leaves half of the limit for the answer."""
        controls = self._owners.controls
        if effort != "none" and "reasoning_effort" in template_text(tokenizer_of(self._tokenizer)):
            return {"chat_template_kwargs": {"reasoning_effort": effort}}
        if not controls.reasoning:
            if effort != "none":
                raise Refusal("This model does not reason. Leave out reasoning_effort.", "reasoning_effort")
            return {}
        limits = [limit, self._options.get("max_new_tokens")]
        budgets = [
            _BUDGETS[effort],
            *(each // 2 for each in limits if each),
            None if controls.budget is None else controls.budget.tokens,
        ]
        switch = {"enable_thinking": effort != "none"}
        return {"chat_template_kwargs": switch, "thinking_budget": min(each for each in budgets if each is not None)}

    def _capped(self, request: Request) -> Request:
        if not (settings := self._owners.settings).limit_given:
            return request
        return dataclasses.replace(
            request, limit=min(request.limit, settings.limit(len(request.prompt.ids), request.position))
        )
