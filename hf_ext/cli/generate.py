"""`hf-ext generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from hf_ext.cli import options
from hf_ext.display import terminal_safe
from hf_ext.generation import Completion
from hf_ext.generation.request import Request
from hf_ext.grammar.grammar import Grammar
from hf_ext.reasoning.results import Delta

_INVALID_OUTPUT = 3


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask the model.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = options.DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as text, without the chat template.")] = False,
    schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema that the answer must fit.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern that the answer must match.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="A permitted answer. Repeat it for each.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. Repeat it for several.")] = None,
    key_file: options.KeyFile = None,
    algorithm: options.Algorithm = None,
    alpha: options.Alpha = None,
    context_width: options.ContextWidth = None,
    reasoning: Annotated[str, typer.Option(help="auto, none, or a reasoning preset.")] = "auto",
    thinking_budget: Annotated[int | None, typer.Option(min=0, help="The most reasoning tokens.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The length limit.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="0 keeps every token.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1)] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
) -> None:
    """Stream the answer to standard output, and the reasoning to standard error.

    The exit status is 3 if the answer does not fit its grammar.
    """
    settings = {
        "grammar": _grammar(schema, regex, choice),
        "watermark": options.load_watermark(key_file, algorithm, alpha, context_width),
        "stop": stop or None,
        "reasoning": None if reasoning == "none" else reasoning,
        "thinking_budget": thinking_budget,
        "max_new_tokens": max_new_tokens,
        **_sampling(temperature, top_k, top_p, key_file is not None),
    }
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off.")
    tokenizer = options.load_tokenizer(model)
    if not raw and not tokenizer.chat_template:
        raise ValueError(f"{model} has no chat template. Pass --raw to continue the prompt as text.")
    messages = [{"role": "system", "content": system}] if system is not None else []
    chat = [*messages, {"role": "user", "content": prompt}]
    loaded = options.load_model(model)
    if seed is not None:
        torch.manual_seed(seed)
    completion = _show(Request(loaded, tokenizer, prompt if raw else chat, **settings))
    if completion.valid is False:
        typer.echo(f"error: {terminal_safe(' '.join(completion.error.split()))}", err=True)
        raise typer.Exit(_INVALID_OUTPUT)
    if completion.finish_reason == "length":
        typer.echo("warning: The output reached its length limit. --max-new-tokens raises it.", err=True)


def _grammar(schema: Path | None, regex: str | None, choice: list[str] | None) -> Grammar | None:
    if (schema is not None) + (regex is not None) + bool(choice) > 1:
        raise ValueError("Pass only one of --schema, --regex and --choice.")
    if schema is not None:
        try:
            value = json.loads(schema.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{schema} is not JSON: {error}.") from None
        if not isinstance(value, dict | bool):
            raise ValueError(f'{schema} must hold a JSON schema, which is an object like {{"type": "object"}}.')
        return Grammar.json(value)
    return Grammar.regex(regex) if regex is not None else Grammar.choice(choice) if choice else None


def _sampling(temperature: float | None, top_k: int | None, top_p: float | None, marked: bool) -> dict[str, Any]:
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given = {name: value for name, value in given.items() if value is not None}
    if temperature != 0:
        return {"do_sample": True, **given} if given else {}
    if marked or len(given) > 1:
        raise ValueError("--temperature 0 is greedy, so it rules out --key-file, --top-k and --top-p.")
    return {"do_sample": False}


def _show(request: Request) -> Completion:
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

    (reader,) = request.run(request.batches[0], listen)
    print(flush=True)
    return reader.completion()
