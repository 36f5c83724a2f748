"""Answer one prompt in the terminal."""

import io
import sys
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import PreTrainedModel

from hf_ext.api.arguments import Arguments
from hf_ext.cli.batch import fail
from hf_ext.cli.options import one_line
from hf_ext.display import terminal_safe
from hf_ext.engine.base import Listener
from hf_ext.jobs.access import Access
from hf_ext.jobs.chats import RowPrompt, as_prompt
from hf_ext.jobs.downloads import download
from hf_ext.jobs.generation import record_of
from hf_ext.jobs.job import Job
from hf_ext.jobs.loading import Checkpoint, load_for_generation
from hf_ext.jobs.media import data_uri, is_url, locate
from hf_ext.jobs.precision import default_dtype
from hf_ext.jobs.processes import Processes, launched_count
from hf_ext.jobs.records import Record, encode
from hf_ext.results import Delta
from hf_ext.tokens.chats import TokenizerOrProcessor


def load_for_one(job: Job, text: str, images: list[str]) -> tuple[PreTrainedModel, TokenizerOrProcessor, RowPrompt]:
    system, raw = job.prompting.system, job.prompting.raw
    if launched_count() > 1:
        raise ValueError("One prompt cannot be shared among processes. Pass --input, or start a single process.")
    prompt = as_prompt(text, system, raw, list(map(_image, images)))
    checkpoint = Checkpoint(job.model)
    if images and (raw or not checkpoint.takes_images):
        raise ValueError("--image needs a vision --model, and the chat template, which --raw turns off.")
    dtype = job.dtype or default_dtype(checkpoint, Processes().on_cpu)
    return *load_for_generation(job.model, raw, "auto", dtype, bool(images)), prompt


def _image(source: str) -> str:
    """What users type themselves needs no leave."""
    if not is_url(source):
        return locate(Path.cwd(), Access(any_folder=True), source)
    download(source, image := io.BytesIO())
    return data_uri(image.getvalue())


def answer(job: Job, text: str, images: list[str], options: dict[str, Any], seed: int | None) -> None:
    model, tokenizer, prompt = load_for_one(job, text, images)
    if seed is not None:
        torch.manual_seed(seed)
    arguments = Arguments(model, tokenizer, **options)
    requests = arguments.requests(prompt)
    streams = options["logprobs"] is None
    [(_, completion)] = arguments.router(requests).run(requests, _printer() if streams else None)
    if streams:
        print(flush=True)
    else:
        print_record(record_of(completion))
    if completion.valid is False:
        fail(completion.error)
    if completion.overruled:
        named = ", ".join(pointer or "the value" for pointer in completion.overruled)
        typer.echo(one_line("warning", f"The schema overruled the model at {named}, so check that."), err=True)
    if completion.watermarked is False:
        typer.echo("warning: The answer is too short or too constrained for the watermark to be found.", err=True)
    if completion.finish_reason == "length":
        still = ", and is still valid" if completion.valid else ""
        typer.echo(f"warning: The output reached its length limit{still}. --max-new-tokens raises it.", err=True)


def print_record(record: Record) -> None:
    print(encode(record).decode(), end="", flush=True)


def _printer() -> Listener:
    thinking = False

    def listen(delta: Delta | None) -> None:
        nonlocal thinking
        if delta is None:
            return
        if delta.reasoning:
            label = "" if thinking else "[reasoning]\n"
            typer.secho(label + terminal_safe(delta.reasoning), nl=False, err=True, dim=True)
            thinking = True
        if thinking and (delta.content or delta.finish_reason):
            typer.secho("\n[end of reasoning]", err=True, dim=True)
            thinking = False
        # A pipe gets the exact text, which detection needs.
        print(terminal_safe(delta.content) if sys.stdout.isatty() else delta.content, end="", flush=True)

    return listen
