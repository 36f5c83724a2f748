"""The stopping criterion for `generate()`."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, StoppingCriteria

from hf_ext.devices import send
from hf_ext.frame import Call, CallFinder, running
from hf_ext.options.controls import Controls
from hf_ext.options.stops import StopArgument, read_stops
from hf_ext.plugins.automaton import MAX_BYTES, Automaton, automaton_for
from hf_ext.plugins.driver import Driver, Plugin
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.tokens import vocabulary_of


@dataclass
class _Progress:
    """How far one automaton has followed a call whose rows only grow."""

    seen: int
    states: torch.Tensor
    flags: torch.Tensor  # all states so far, or-ed: the lowest bit latches the first stop


class StopStringCriteria(Plugin, StoppingCriteria):
    r"""Stops a row on the token that completes a stop string. A drop-in for transformers' class.

    It matches bytes, so a character split over tokens stops on the right one, and special tokens count as
    their text. Inside `generate()` it never matches into the prompt or the reasoning, waits for `min_new_tokens`, and
    sees every token of a step. Called directly without `prompt_length`, it reports stop strings that end in the last
    token.

    Args:
        tokenizer: The model's tokenizer.
        stop_strings: A string, a list, or one list for each prompt.
        reasoning: `"auto"`, a preset's name or a `ReasoningFormat`. `None` matches inside reasoning too.
        prompt_length: Where the output begins. Inside `generate()` it is found for you.

    Example:
        >>> from hf_ext import StopStringCriteria
        >>> stop = StopStringCriteria(tokenizer, ["\n", "。"])
        >>> inputs = tokenizer("Is the sea salty?", return_tensors="pt")
        >>> output = model.generate(**inputs, stopping_criteria=[stop], max_new_tokens=8)
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_strings: StopArgument,
        *,
        reasoning: ReasoningArgument = "auto",
        prompt_length: int | None = None,
    ) -> None:
        super().__init__()
        self._stops, self._per_prompt = read_stops(stop_strings)
        self._vocabulary = vocabulary_of(tokenizer)
        self._reasoning = ReasoningChoice(reasoning, tokenizer)
        controls = [
            Controls(self._vocabulary, self._reasoning, stops=stops, tools_unknown=True) for stops in self._stops
        ]
        listed = "lists of stop strings" if self._per_prompt else None
        self._driver = Driver(CallFinder(type(self).__name__, prompt_length), tokenizer, controls, listed)
        distinct = [stops for stops in dict.fromkeys(self._stops) if stops]
        # Tables on the device serve a few short strings. Everything else is matched on the host.
        self._too_long = sum(len(stop) for stops in distinct for stop in stops) > MAX_BYTES
        self._names_format = reasoning not in ("auto", None)
        self._scanners = [item.stop_scanner for item in controls]
        # Each automaton, and which prompts it serves.
        self._automata = [
            (automaton_for(self._vocabulary, stops), torch.tensor([other == stops for other in self._stops]))
            for stops in ([] if self._too_long else distinct)
        ]

    @property
    def stop_strings(self) -> tuple[str, ...] | tuple[tuple[str, ...], ...]:
        lists = tuple(tuple(stop.decode() for stop in stops) for stops in self._stops)
        return lists if self._per_prompt else lists[0]

    def __call__(self, input_ids: torch.Tensor, scores: object = None, **kwargs: object) -> torch.Tensor:
        rows = input_ids.shape[0]
        call, start = None, self._driver.finder.prompt_length
        # Reasoning can be followed only from the output's start, which a direct call need not give.
        follows_reasoning = self._names_format or (bool(self._reasoning) and start is not None)
        if follows_reasoning or not (torch.compiler.is_compiling() or (start is None and running() is None)):
            call = self._driver.finder.find(input_ids).call
            start = self._driver.finder.start(call)
        copies = 1 if call is None else call.copies(rows)
        self._driver.check(rows // copies)
        if call is not None and (self._reasoning or self._too_long):
            sequences = self._driver.sequences(call, input_ids)
            return send(np.array([sequence.finish_reason is not None for sequence in sequences]), input_ids.device)

        stopped = torch.zeros(rows, dtype=torch.bool, device=input_ids.device)
        if input_ids.shape[1] <= (start or 0):
            return stopped
        if self._too_long:
            return send(
                np.array([self._found(r, ids, start) for r, ids in enumerate(input_ids.tolist())]), input_ids.device
            )
        for automaton, serves in self._automata:
            if start is None:
                hits = automaton.ends_in_last(input_ids)
            elif call is not None and call.appends_only:
                hits = self._follow(automaton, call, input_ids, start)
            else:
                hits = automaton.ends_anywhere(input_ids[:, start:], max(0, call.min_length - start) if call else 0)
            if self._per_prompt:
                hits = hits & serves.to(hits.device, non_blocking=hits.is_cuda).repeat_interleave(copies)
            stopped = stopped | hits
        return stopped

    def _found(self, row: int, ids: list[int], start: int | None) -> bool:
        """Whether the tokens from `start` hold a stop string. With no `start`, it must end in the last token."""
        prompt = row if self._per_prompt else 0
        if start is not None:
            return self._scanners[prompt].find(self._vocabulary.join(ids[start:]), final=True)[1] is not None
        text, last = self._vocabulary.join(ids), len(self._vocabulary[ids[-1]])
        return any(text.endswith(self._stops[prompt], 0, len(text) - cut) for cut in range(last))

    def _follow(self, automaton: Automaton, call: Call, input_ids: torch.Tensor, start: int) -> torch.Tensor:
        def begin() -> _Progress:
            zeros = input_ids.new_zeros(len(input_ids), dtype=torch.int32)
            return _Progress(start, zeros, zeros)

        progress = call.state((self, automaton), begin)
        for position in range(progress.seen, input_ids.shape[1]):
            progress.states = automaton.step(progress.states, input_ids[:, position])
            if position >= call.min_length:
                progress.flags = progress.flags | progress.states
        progress.seen = input_ids.shape[1]
        return (progress.flags & 1).bool()
