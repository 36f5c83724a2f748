"""Check `extract`'s options and examples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_ext.api.arguments import Arguments
from hf_ext.extraction.answers import read_answer
from hf_ext.extraction.fields import Division
from hf_ext.extraction.prompt import Example
from hf_ext.tokens.chats import TokenizerOrProcessor

_REFUSED = """grammar tools tool_choice tool_format parallel_tool_calls stop stop_strings num_return_sequences logprobs
    top_logprobs show_schema close_at_limit streamer""".split()  # noqa: SIM905
_NEUTRAL = {"batch_size", "chat_template_kwargs", "fast", "max_new_tokens", "prefix_cache", "reasoning", "seed"}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class ExtractOptions(NamedTuple):
    arguments: Arguments  # for what the model writes
    batch_size: int
    template_kwargs: Mapping[str, Any]
    may_pack: bool
    shapes_decoding: bool  # whether an option can only take effect if the model writes every value


def read_options(model: PreTrainedModel, tokenizer: TokenizerOrProcessor, given: dict[str, Any]) -> ExtractOptions:
    for name in given.keys() & _REFUSED:
        raise ValueError(f"{name}= does not apply to extract(). Leave it out, or use generate().")
    is_greedy = given.get("do_sample") is False or given.get("temperature") == 0
    if is_greedy and given.get("watermark") is not None:
        raise ValueError("Greedy decoding cannot be watermarked. Leave out do_sample=False or temperature=0.")
    idle = {"do_sample", *_SAMPLING} if is_greedy else set()
    given = {name: value for name, value in given.items() if value is not None and name not in idle}
    thinks = "thinking_budget" in given or (given.get("chat_template_kwargs") or {}).get("enable_thinking")
    template_kwargs = {"enable_thinking": bool(thinks)} | dict(given.pop("chat_template_kwargs", {}))
    samples = not given.keys().isdisjoint({"watermark", *_SAMPLING})
    # A model's own defaults suit chat. A penalty on repetition is a penalty on copying.
    defaults: dict[str, Any] = {"do_sample": samples, "repetition_penalty": 1.0}
    defaults = {} if "generation_config" in given or "continuous_batching_config" in given else defaults
    arguments = Arguments(model, tokenizer, logprobs=0, **defaults | given)
    if model.config.is_encoder_decoder:
        raise ValueError("extract() needs a decoder-only model. With an encoder-decoder, use generate() and a grammar.")
    shapes_decoding = bool(thinks or given.keys() - _NEUTRAL)
    batch_size = arguments.engine_options.batch_size
    return ExtractOptions(arguments, batch_size, template_kwargs, given.get("fast") is not False, shapes_decoding)


def read_examples(examples: Iterable[object], division: Division) -> list[Example]:
    read = []
    for position, example in enumerate(examples):
        if not isinstance(example, Sequence) or isinstance(example, str) or len(example) != 2:
            raise TypeError(f"Example {position} must be a pair (text, answer), got {example!r:.80}.")
        text, answer = example
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"Example {position} has no text. Each example is a pair (text, answer).")
        try:
            read.append(Example(text, read_answer(answer, division)))
            division.check(read[-1].answer)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Example {position}: {error}") from None
    return read
