"""`generate()`, `stream()` and `astream()`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.api.arguments import Arguments
from hf_ext.api.streaming import Stream, async_deltas
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.routes import Fast, Router
from hf_ext.options.request import Request
from hf_ext.options.stops import StopArgument
from hf_ext.reasoning.choice import ReasoningArgument
from hf_ext.results import Completion, Completions, Delta
from hf_ext.tools.format import ToolFormat
from hf_ext.tools.toolbox import ToolChoice
from hf_ext.watermark import GumbelWatermark


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: object,
    *,
    grammar: object = None,
    watermark: GumbelWatermark | None = None,
    stop: StopArgument | None = None,
    thinking_budget: int | None = None,
    thinking_lead_in: str = "",
    tools: Sequence[object] | None = None,
    tool_choice: ToolChoice = "auto",
    tool_format: str | ToolFormat = "auto",
    parallel_tool_calls: bool = True,
    reasoning: ReasoningArgument = "auto",
    close_at_limit: bool = False,
    fast: Fast = "auto",
    batch_size: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    seed: int | None = None,
    prefix_cache: PrefixCache | None = None,
    logprobs: int | None = None,
    show_schema: bool = False,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    **generate_kwargs: Any,
) -> list[Completion]:
    """Generate for one prompt or many. The result is a flat list in prompt order, with copies adjacent.

    Args:
        tokenizer: The model's tokenizer, or its processor if messages hold images or audio.
        prompts: A string (raw text), a list of messages (a chat), a request, or a list of those. A request is a dict
            with `"messages"`, `"prompt"` or `"input_ids"`, and any options that it has over the call's.
            The body of an OpenAI chat request is one.
        grammar: A `Grammar`, a JSON schema or a type; or a list with one of those, or `None`, for each prompt.
        watermark: Marks the output, and turns sampling on.
        stop: A stop string, a list, or one list for each prompt. They apply to the answer only.
        thinking_budget: The most reasoning tokens to allow.
        thinking_lead_in: Text to force before the closing marker when the budget runs out.
        tools: Python functions or JSON schemas that the model may call.
        tool_choice: `"auto"`, `"required"`, `"none"` or a tool's name, also in OpenAI's forms.
        tool_format: The syntax of calls: a `ToolFormat` or a preset's name. `"auto"` learns it from the chat template.
        parallel_tool_calls: Whether one reply may hold several calls.
        reasoning: `"auto"`, a preset's name, a `ReasoningFormat` or `None`.
        close_at_limit: As the length limit nears, steer the output so that it ends valid.
        fast: `"auto"` uses our engine where it applies, and `True` raises or warns with the reason where it does not.
        batch_size: The most prompts that run at once. The default is 16 on a CPU and 32 elsewhere.
        chat_template_kwargs: Passed to `apply_chat_template`, such as `{"enable_thinking": False}`.
        progress: Whether to show a progress bar. By default there is one if some prompts must wait.
        seed: Makes sampling repeatable. By default it is drawn from torch's generator.
        prefix_cache: Keeps what this call computes for later ones that begin alike.
        logprobs: Asks for each token's log-probability, with so many alternatives, and for `confidence`.
        show_schema: Adds a description of the JSON grammar's fields to the prompt.
        continuous_batching_config: Runs the call on transformers' continuous batching.
        **generate_kwargs: Passed to `model.generate`. `max_new_tokens` defaults to the model's own, else 1,024,
            on top of any `thinking_budget`. `temperature`, `top_k`, `top_p` and `min_p` turn sampling on.

    Example:
        >>> from hf_ext import generate
        >>> chat = [{"role": "user", "content": "Is the sea salty?"}]
        >>> [completion] = generate(model, tokenizer, chat, grammar=bool)
        >>> completion.valid, type(completion.parsed)
        (True, <class 'bool'>)
    """
    arguments = Arguments(
        model,
        tokenizer,
        grammar=grammar,
        watermark=watermark,
        stop=stop,
        thinking_budget=thinking_budget,
        thinking_lead_in=thinking_lead_in,
        tools=tools,
        tool_choice=tool_choice,
        tool_format=tool_format,
        parallel_tool_calls=parallel_tool_calls,
        reasoning=reasoning,
        close_at_limit=close_at_limit,
        fast=fast,
        batch_size=batch_size,
        chat_template_kwargs=chat_template_kwargs,
        seed=seed,
        prefix_cache=prefix_cache,
        logprobs=logprobs,
        show_schema=show_schema,
        continuous_batching_config=continuous_batching_config,
        **generate_kwargs,
    )
    requests = arguments.requests(prompts)
    router = arguments.router(requests)
    shown = (
        len({request.prompt_key for request in requests}) > router.options.batch_size if progress is None else progress
    )
    with closing(router.run(requests)) as results:
        done = dict(iter(tqdm(results, total=len(requests), desc="Generating", unit="output", disable=not shown)))
    return Completions(done[request.index] for request in requests)


def stream(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: object, **options: Any) -> Stream:
    """Yield `Delta`s that add up to what `generate()` returns. It takes the same arguments, but no `progress`.

    The model runs in a thread. Its exceptions are raised here, and leaving the loop stops these requests.

    Example:
        >>> from hf_ext import Grammar, stream
        >>> deltas = stream(model, tokenizer, "Count:", grammar=Grammar.regex(" one two"))
        >>> "".join(delta.content for delta in deltas)
        ' one two'
    """
    return Stream(*_streamed(model, tokenizer, prompts, options))


def astream(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: object, **options: Any
) -> AsyncIterator[Delta]:
    """As `stream()`, for `async for`. Wrap it in `contextlib.aclosing` to wait for its end when you leave early.

    Example:
        >>> import asyncio
        >>> from hf_ext import Grammar, astream
        >>> async def main():
        ...     async for delta in astream(model, tokenizer, "Count:", grammar=Grammar.regex("one two")):
        ...         print(delta.content, end="")
        >>> asyncio.run(main())
        one two
    """
    return async_deltas(*_streamed(model, tokenizer, prompts, options))


def _streamed(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: object, options: dict[str, Any]
) -> tuple[Router, list[Request]]:
    for name in ("streamer", "custom_generate", "progress"):
        if name in options:
            raise ValueError(f"{name}= does not apply to a stream. Leave it out, or use generate().")
    arguments = Arguments(model, tokenizer, **options)
    requests = arguments.requests(prompts)
    if any(request.options.settings.beams > 1 for request in requests):
        raise ValueError("Beam search knows its output only at the end. Pass num_beams=1, or use generate().")
    return arguments.router(requests), requests
