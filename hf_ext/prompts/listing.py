"""Tell one prompt from several, as `pipeline()` does: a string is raw text, and a list of messages is a chat."""

from collections.abc import Iterable, Mapping

from hf_ext.prompts.messages import is_message


def list_prompts(prompts: object) -> list[object]:
    """Return a list of prompts, whether one or several were given."""
    refuse_table(prompts)
    if isinstance(prompts, str) or (
        isinstance(prompts, Mapping) and prompts.keys() & {"messages", "prompt", "input_ids"}
    ):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be a string, a list of messages, a request or a list of those; got {type(prompts).__name__}."
        )
    prompts = list(prompts)
    return [prompts] if prompts and is_message(prompts[0]) else prompts


def refuse_table(prompts: object) -> None:
    """A table of pandas, polars or pyarrow iterates over its columns, whose names would pass for prompts."""
    if hasattr(type(prompts), "columns"):
        raise TypeError(
            f'prompts is a {type(prompts).__name__}. Pass one column, such as table["prompt"].to_list(), '
            'or a dict for each row, such as table.to_dict("records").'
        )
