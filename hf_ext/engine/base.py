"""What the routes have in common."""

from collections.abc import Callable, Generator
from itertools import groupby

from hf_ext.options.request import Request
from hf_ext.results import Completion, Delta
from hf_ext.sequence.transcript import Transcript

# Hears of each delta, and may get None after a step that made none. It may raise, to stop generation.
Listener = Callable[[Delta | None], None]
Completions = Generator[tuple[int, Completion], None, None]  # with each request's index, as they finish


def by_prompt(requests: list[Request]) -> list[list[Request]]:
    return [list(samples) for _, samples in groupby(requests, lambda request: request.prompt_key)]


def report(transcripts: list[Transcript], listen: Listener | None) -> None:
    if listen is not None:
        for transcript in transcripts:
            listen(transcript.take_delta())
