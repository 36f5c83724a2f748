"""TRL's real chat templates, and a tiny model that writes what they render."""

import copy
import functools
import importlib.util
import json
import re
from pathlib import Path

from support import chat, small_tokenizer, tiny_model

from hf_ext import ToolCall, generate
from hf_ext.tokens import vocabulary_of

FOLDER = Path(importlib.util.find_spec("trl").submodule_search_locations[0], "chat_templates")
TEMPLATES = {path.stem: path for path in sorted(FOLDER.glob("*.jinja")) if not path.stem.endswith("_training")}
SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]")
# As whole tokens, these make the calls shorter and so the tests faster.
WORDS = re.findall(r"\w+", "parameter function arguments tool_call invoke name string search query limit clock atem")


def tool(name, required=(), **properties):
    properties = {key: {**schema, "description": f"The {key}."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("search", ["query"], query=STRING, limit=INTEGER),
    tool(
        "search_all",
        ["text"],
        text=STRING,
        zip=STRING,
        weight={"type": "number"},
        exact={"type": "boolean"},
        since={"type": "string", "nullable": True},
        tags={"type": "array", "items": {"type": "string", "enum": ["it's", "b"]}},
        area={"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x", "y"]},
    ),
    tool("clock"),
]
SEARCH = ToolCall("search", {"limit": 3, "query": "Zürich"})
CLOCK = ToolCall("clock", {})
VARIED = ToolCall(
    "search_all",
    {
        "area": {"y": 2, "x": -1},
        "zip": "10115",
        "exact": True,
        "text": 'a "b" \\ it\'s\n\t<p>{x}</p> [1], 結',
        "since": None,
        "tags": ["it's", "b"],
        "weight": 0.5,
    },
)


def with_template(source, special=False):
    """A small tokenizer with this template. With `special`, the markers in its source are special tokens."""
    source = TEMPLATES[source].read_text("utf-8") if source in TEMPLATES else source
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(source))) * special, special_tokens=True)
    tokenizer.add_tokens(WORDS)
    tokenizer.chat_template, tokenizer.bos_token = source, tokenizer.pad_token
    return tokenizer


def rendered(tokenizer, calls, content="", tools=TOOLS):
    """What the template writes for these calls after its generation prompt, or None if it cannot write them."""
    prompt = tokenizer.apply_chat_template(chat(), tools=tools, add_generation_prompt=True, tokenize=False)
    for encode in (dict, json.dumps):
        entries = [
            {"id": f"call0000{i}", "type": "function", "function": {"name": c.name, "arguments": encode(c.arguments)}}
            for i, c in enumerate(calls)
        ]
        try:
            message = {"role": "assistant", "content": content, "tool_calls": entries}
            text = tokenizer.apply_chat_template([*chat(), message], tools=tools, tokenize=False)
        except Exception:
            continue
        start = next((at for at, char in enumerate(prompt) if text[at] != char), len(prompt))
        if not text.startswith(prompt) and (marker := re.search(r"<[^<>]*$", text[:start])):
            start = marker.start()
        # Past turns may be laid out differently. Then the reply begins after the marker that ends the prompt.
        last = re.search(r"(<[^<>]*>|\[/?[A-Z]+\])\s*$", prompt)
        if not text.startswith(prompt) and last and last[1] in text[start:].partition(calls[0].name)[0]:
            start = text.index(last[1], start) + len(last[1])
        reply = text[start:].partition(tokenizer.eos_token)[0]
        return reply if all(call.name in reply for call in calls) else None
    return None


@functools.cache
def _model(size):
    return tiny_model(small_tokenizer(), vocab_size=size, num_hidden_layers=0, max_position_embeddings=16384)


def scripted(tokenizer, script, run=generate, prompt=None, **options):
    """Have a tiny model want `script`, in whichever tokens the grammar allows, and then EOS."""
    vocabulary, target, starts = vocabulary_of(tokenizer), script.encode(), []

    def follow(input_ids, scores):
        starts.append(input_ids.shape[1])
        done = vocabulary.join(input_ids[0, starts[0] :].tolist())
        rest = target[len(done) :] if target.startswith(done) else b""
        for token in vocabulary.prefixes_of(rest[:40]) if rest else [tokenizer.eos_token_id]:
            scores = scores.index_fill(1, input_ids.new_tensor([token]), 100 + 20 * len(vocabulary[token]))
        return scores

    options = {"tools": TOOLS, "logits_processor": [follow], "max_new_tokens": len(target) + 20} | options
    result = list(run(_model(len(tokenizer)), tokenizer, prompt or chat(), **options))
    return result[0] if run is generate else result
