"""`hf-ext generate`."""

import functools
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hf_ext.cli import batch, options
from hf_ext.jobs.access import Access

if TYPE_CHECKING:
    from hf_ext.grammar.grammar import Grammar

# Whatever the model's own configuration says: beams can be neither streamed nor watermarked.
_ONE_OUTPUT = {"num_beams": 1, "num_return_sequences": 1}


def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to ask the model.")] = None,
    source: batch.Source = None,
    target: batch.Target = None,
    template: batch.TemplateText = None,
    image_column: batch.ImageColumns = None,
    image: batch.Images = None,
    allow_folder: batch.AllowFolders = None,
    allow_urls: batch.AllowUrls = False,
    encoding: options.Encoding = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Rows of --input at a time (default 16 on a CPU, else 32).")
    ] = None,
    model: batch.Model = options.DEFAULT_MODEL,
    dtype: batch.Dtype = None,
    system: batch.System = None,
    raw: batch.Raw = False,
    schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema that the answer must fit.")] = None,
    show_schema: Annotated[
        bool, typer.Option("--show-schema", help="Describe the schema's fields to the model, in the prompt.")
    ] = False,
    quote_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column that x-quote fields quote (default: the message).")
    ] = None,
    no_strict: Annotated[
        bool, typer.Option("--no-strict", help="Allow schema keywords that can only be checked afterwards.")
    ] = False,
    regex: Annotated[str | None, typer.Option(help="A pattern that the answer must match.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="A permitted answer. Repeat it for each.")] = None,
    close_at_limit: Annotated[
        bool, typer.Option("--close-at-limit", help="Steer the answer to a valid end as the length limit nears.")
    ] = False,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. Repeat it for several.")] = None,
    key_file: options.KeyFile = None,
    key_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="A column of labels, from which each row's key is derived.")
    ] = None,
    variety: Annotated[
        bool | None,
        typer.Option(
            "--variety/--no-variety", help="Watermarked answers open unmarked, so that they differ (default: on)."
        ),
    ] = None,
    algorithm: options.Algorithm = None,
    alpha: options.Alpha = None,
    context_width: options.ContextWidth = None,
    reasoning: Annotated[str, typer.Option(help="auto, none, or a reasoning preset.")] = "auto",
    thinking_budget: Annotated[int | None, typer.Option(min=0, help="The most reasoning tokens.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The length limit.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="0 keeps every token.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1)] = None,
    logprobs: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Record log-probabilities, with N alternatives, and each field's confidence."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
) -> None:
    """Answer one prompt, or each row of a table.

    One answer streams to standard output, and its reasoning to standard error. With --input and --output it is a
    batch job, which `accelerate launch -m hf_ext` shares among processes.

    The exit status is 3 if an answer does not fit its grammar or a row fails.
    """
    for_tables = {
        "--template": template,
        "--image-column": image_column or None,
        "--key-column": key_column,
        "--quote-column": quote_column,
        "--allow-folder": allow_folder or None,
        "--allow-urls": allow_urls or None,
        "--encoding": encoding,
        "--batch-size": batch_size,
    }
    batch.check_mode(prompt, image, source, target, for_tables)
    access = Access(tuple(allow_folder or ()), allow_urls)
    prompting, settings = batch.read_prompting(system, raw, template, image_column, access, key_column, quote_column)
    if (no_strict or show_schema) and schema is None:
        raise ValueError(f"{'--no-strict' if no_strict else '--show-schema'} needs --schema.")
    schema_value = None if schema is None else options.read_schema(schema)
    grammar = _grammar(schema_value, not no_strict, regex, choice)
    if quote_column is not None and not _has_quotes(grammar):
        raise ValueError('--quote-column needs a --schema with a string field that has "x-quote": true.')
    if close_at_limit and grammar is None:
        raise ValueError("--close-at-limit needs --schema, --regex or --choice.")
    mark = options.load_watermark(key_file, algorithm, alpha, context_width, variety)
    if key_column is not None and mark is None:
        raise ValueError("--key-column needs --key-file, the master key.")
    arguments = {
        "grammar": grammar,
        "close_at_limit": close_at_limit,
        "watermark": mark,
        "stop": stop or None,
        "reasoning": None if reasoning == "none" else reasoning,
        "thinking_budget": thinking_budget,
        "max_new_tokens": max_new_tokens,
        "logprobs": logprobs,
        "show_schema": show_schema,
        **_ONE_OUTPUT,
        **_sampling(temperature, top_k, top_p, mark is not None),
    }
    settings |= {
        "schema": schema_value,
        "no-strict": no_strict,
        "regex": regex,
        "choice": choice or None,
        "close-at-limit": close_at_limit,
        "stop": stop or None,
        "algorithm": mark and mark.algorithm,
        "alpha": mark and mark.alpha,
        "context-width": mark and mark.context_width,
        "variety": variety,
        "no-variety": variety is False,
        "reasoning": reasoning,
        "thinking-budget": thinking_budget,
        "max-new-tokens": max_new_tokens,
        "temperature": temperature,
        "top-k": top_k,
        "top-p": top_p,
        "seed": seed,
        "logprobs": logprobs,
        "show-schema": show_schema,
        "encoding": encoding,
    }

    from hf_ext.cli.answer import answer
    from hf_ext.jobs.generation import Generation
    from hf_ext.jobs.job import Job, run_job

    method = functools.partial(Generation, options=arguments, seed=seed)
    job = Job(model, dtype, prompting, method, batch.given(settings), mark)
    if prompt is not None:
        answer(job, prompt, image or [], arguments, seed)
    else:
        assert source is not None and target is not None
        batch.report(target, run_job(job, source, target, batch_size))


def _grammar(
    schema: dict[str, Any] | bool | None, strict: bool, regex: str | None, choice: list[str] | None
) -> "Grammar | None":
    from hf_ext.grammar.grammar import Grammar

    if (schema is not None) + (regex is not None) + bool(choice) > 1:
        raise ValueError("Pass only one of --schema, --regex and --choice.")
    if schema is None:
        return Grammar.regex(regex) if regex is not None else Grammar.choice(choice) if choice else None
    grammar = Grammar.json(schema, strict=strict)
    if grammar.unenforced:
        warnings.warn(f"Checked only after generation: {', '.join(grammar.unenforced)}.", stacklevel=1)
    return grammar


def _has_quotes(grammar: "Grammar | None") -> bool:
    from hf_ext.grammar.grammar import needs_source

    return needs_source(grammar)


def _sampling(temperature: float | None, top_k: int | None, top_p: float | None, marked: bool) -> dict[str, Any]:
    given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if not math.isfinite(value):
            raise ValueError(f"--{name.replace('_', '-')} must be a finite number.")
    if temperature != 0:
        return {"do_sample": True, **given} if given else {}
    if marked or len(given) > 1:
        raise ValueError("--temperature 0 is greedy, so it rules out --key-file, --top-k and --top-p.")
    return {"do_sample": False}
