"""Choose each request's route: our engine, or transformers' loop for one that needs it."""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from transformers import ContinuousBatchingConfig, PreTrainedModel

from hf_ext.engine.base import Completions, Listener
from hf_ext.engine.continuous import run_continuously
from hf_ext.engine.dry_run import check_settings
from hf_ext.engine.loop import LoopRoute
from hf_ext.engine.model import base_model, evaluating
from hf_ext.engine.obstacles import Obstacles, declined, has_own_generate, warn_of_loop
from hf_ext.engine.ours import OurRoute, Sink
from hf_ext.engine.passes.hooks import HookChangesValues
from hf_ext.engine.passes.trial import media_obstacle, trial_of
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.processors import recognise_settings
from hf_ext.engine.session import Session
from hf_ext.options.request import Request
from hf_ext.results import Delta

Fast = bool | Literal["auto"]


@dataclass(frozen=True)
class EngineOptions:
    """The arguments that say how to run a call, which change no result."""

    fast: Fast
    batch_size: int
    prefix_cache: PrefixCache | None
    continuous_batching_config: ContinuousBatchingConfig | None
    in_order: bool = False  # for a job or a server, whose prefix cache nobody has asked for


class Router:
    """Building one checks `requests`, without running the model. It runs those, or any part of them."""

    def __init__(self, model: PreTrainedModel, requests: list[Request], options: EngineOptions) -> None:
        self.model, self.options, self._obstacles = model, options, Obstacles(model)
        self.loop = LoopRoute(model, options.batch_size)
        found = [self._obstacles.of(request) for request in requests]
        obstacle, all_settings = next(filter(None, found), None), {request.options.settings for request in requests}
        for settings in all_settings if obstacle is None else ():
            for driver in recognise_settings(settings).drivers:
                driver.check(len({request.position for request in requests}))
        if options.continuous_batching_config is not None:
            if reason := obstacle or next(filter(None, map(_continuous_obstacle, requests)), None):
                raise ValueError(
                    f"Continuous batching cannot run this call: {reason}. Leave out continuous_batching_config=."
                )
        elif obstacle is not None and options.fast is True:
            raise declined(obstacle)
        elif len(all_settings) > 1:  # otherwise the first batch checks them for all
            check_settings(model, [r for r, own in zip(requests, found, strict=True) if own or not options.fast])

    def run(self, requests: list[Request], listen: Listener | None = None) -> Completions:
        if (config := self.options.continuous_batching_config) is not None:
            yield from run_continuously(self.model, requests, config, self.options.batch_size, listen)
            return
        left, has_spoken = {request.index: request for request in requests}, False

        def hear(delta: Delta | None) -> None:
            nonlocal has_spoken
            has_spoken = True
            assert listen is not None
            listen(delta)

        while ours := self._our_share(list(left.values())):
            try:
                with closing(self._our_route().run(ours, listen and hear)) as results:
                    for index, completion in results:
                        del left[index]
                        yield index, completion
                break
            except HookChangesValues:  # so the model has to be tried again, with that hook
                if has_spoken:
                    raise
        yield from self.loop.run(list(left.values()), listen)

    def start(self, requests: list[Request], sink: Sink) -> Callable[[], None] | None:
        """If all can take our route, start them with nobody waiting, and return the function that stops them."""
        if self.options.continuous_batching_config is not None or any(self.reasons_for_loop(requests)):
            return None
        return self._our_route().start(requests, sink)

    def reasons_for_loop(self, requests: list[Request]) -> list[str | None]:
        """For each request, why it takes transformers' loop, if it does. This tries the model, if that is still due."""
        fast, base = self.options.fast, base_model(self.model)
        shared = "it has fast=False" if fast is False else None
        if fast == "auto" and has_own_generate(self.model):
            shared = "the model has a generate() of its own"
        reasons = [shared or self._obstacles.of(request) or _streamer_obstacle(request) for request in requests]
        if all(reasons):
            return reasons
        with evaluating(self.model):
            trial = trial_of(base)
            return [
                reason or trial.obstacle or media_obstacle(base, trial, request.prompt)
                for reason, request in zip(reasons, requests, strict=True)
            ]

    def _our_share(self, requests: list[Request]) -> list[Request]:
        reasons = self.reasons_for_loop(requests)
        if (reason := next(filter(None, reasons), None)) is not None:
            if self.options.fast is True:
                warn_of_loop(reason)
            elif self.options.prefix_cache is not None and not self.options.in_order:
                whom = "this call" if all(reasons) else f"prompt {requests[reasons.index(reason)].position}"
                warnings.warn(f"prefix_cache= has no effect on {whom}: {reason}.", stacklevel=2)
        return [request for request, reason in zip(requests, reasons, strict=True) if not reason]

    def _our_route(self) -> OurRoute:
        with evaluating(self.model):
            base = base_model(self.model)
            session = Session(base, trial_of(base), self.options.prefix_cache)
        return OurRoute(self.model, session, self.options.batch_size, self.options.in_order)


def _streamer_obstacle(request: Request) -> str | None:
    return None if request.options.settings.streamer is None else "it has a streamer"


def _continuous_obstacle(request: Request) -> str | None:
    if request.prompt.media is not None:
        return "its prompts hold images or audio"
    return _streamer_obstacle(request) or (request.options.settings.adapter and "it has adapter_names=") or None
