"""Real chat templates from the installed TRL, and chats in several shapes, for the tests of what generate() takes."""

import copy
from importlib.util import find_spec
from pathlib import Path

from support import small_tokenizer

from hf_ext.api.arguments import Arguments


def package_folder(name):
    return Path(find_spec(name).origin).parent  # without importing it


TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted((package_folder("trl") / "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}


def with_template(name):
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.chat_template, tokenizer.bos_token = TEMPLATES[name], "<pad>"
    return tokenizer


def prompt_ids(model, tokenizer, prompt, **options):
    """The ids that generate() gives the model."""
    return Arguments(model, tokenizer, reasoning=None, max_new_tokens=1, **options).requests([prompt])[0].prompt.ids


def history(arguments, content="", text=str, call_id="a1B2c3D4e"):
    """A finished turn with a tool call, then a new question. `text` gives each message's text its shape."""
    call = {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "user", "content": text("When is high tide?")},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "name": "tide", "content": text("At noon")},
        {"role": "assistant", "content": text("Come at twelve.")},
        {"role": "user", "content": text("Thanks")},
    ]


def as_parts(text):
    return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]
