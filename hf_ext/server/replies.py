"""From our deltas and completions to OpenAI's objects."""

import itertools
import json
import secrets
import time
from collections import Counter
from typing import Any

from hf_ext.results import Completion, Delta, ToolCall
from hf_ext.server.bodies import ChatBody
from hf_ext.server.reading import ClientCall

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class Reply:
    """To one call, whole or in chunks."""

    def __init__(self, call: ClientCall, model_name: str) -> None:
        self._call, self._is_chat = call, isinstance(call.body, ChatBody)
        self._vocabulary = call.requests[0].options.controls.vocabulary
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model_name}
        self._calls_sent: Counter[int] = Counter()
        self._begun: set[int] = set()
        self.completions: dict[int, Completion] = {}

    def whole(self) -> Json:
        choices = []
        for index, completion in sorted(self.completions.items()):
            own: Json = {"text": completion.content}
            if self._is_chat:
                message: Json = {"role": "assistant", "content": completion.content, "refusal": None}
                message |= {"reasoning": completion.reasoning} if completion.reasoning else {}
                if completion.tool_calls:
                    message |= {
                        "content": completion.content or None,
                        "tool_calls": [*map(_call, completion.tool_calls)],
                    }
                own = {"message": message}
            choices.append(own | self._ending(index, completion))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        fields: Json = {name: text for name in ("content", "reasoning") if (text := getattr(delta, name))}
        if delta.tool_calls:
            first = self._calls_sent[delta.index]
            fields["tool_calls"] = [{"index": n} | _call(call) for n, call in enumerate(delta.tool_calls, first)]
            self._calls_sent[delta.index] += len(delta.tool_calls)
        return self._chunk(delta.index, fields, {"index": delta.index, "finish_reason": None, "logprobs": None})

    def last_chunk(self, index: int) -> Json:
        return self._chunk(index, {}, self._ending(index, self.completions[index]))

    def usage_chunk(self) -> Json:
        return self._chunk_of([]) | {"usage": self._usage()}

    def _chunk(self, index: int, fields: Json, rest: Json) -> Json:
        if not self._is_chat:
            return self._chunk_of([{"text": fields.get("content", "")} | rest])
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return self._chunk_of([{"delta": role | fields} | rest])

    def _chunk_of(self, choices: list[Json]) -> Json:
        return self._head | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }

    def _ending(self, index: int, completion: Completion) -> Json:
        verdicts = {name: getattr(completion, name) for name in ("valid", "error", "overruled", "watermarked")}
        ending = {"index": index, "finish_reason": completion.finish_reason, "logprobs": self._logprobs(completion)}
        return ending | {"hf_ext": verdicts}

    def _logprobs(self, completion: Completion) -> Json | None:
        """Those of the answer, without its EOS."""
        if completion.logprobs is None or completion.top_logprobs is None:
            return None
        eos_ids = self._call.requests[0].options.settings.eos_ids
        scored = list(zip(completion.token_ids, completion.logprobs, completion.top_logprobs, strict=True))
        entries = [
            self._token(token, logprob) | {"top_logprobs": list(itertools.starmap(self._token, top.items()))}
            for token, logprob, top in scored[completion.answer_start :]
            if token not in eos_ids
        ]
        if self._is_chat:
            return {"content": entries, "refusal": None}
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": list(itertools.accumulate((len(entry["token"]) for entry in entries), initial=0))[:-1],
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = self._vocabulary[token]
        return {"token": data.decode(errors="replace"), "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = {request.prompt_key: self.completions[request.index] for request in reversed(self._call.requests)}
        prompt = sum(completion.prompt_tokens for completion in firsts.values())
        output = sum(len(completion.token_ids) for completion in self.completions.values())
        reasoning = sum(completion.answer_start for completion in self.completions.values() if completion.reasoning)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts.values())},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id or f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
