"""A prefill that opens reasoning. Some templates close an empty block before every reply that has no whole one."""

import re

from hf_ext.prompts.messages import Message, parts_of
from hf_ext.prompts.shield import EditedIds
from hf_ext.tokens import Vocabulary

_OPENER = re.compile(r"\s*<([^<>/\s]+)>")
_REACH = 64  # bytes before the prefill, in which the block lies


def opened_tag(message: Message) -> str:
    """The name of the tag that a prefill begins with and leaves open, if any."""
    content = message.get("content")
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in parts_of(message))
    opener = _OPENER.match(text)
    return opener[1] if opener and f"</{opener[1]}>" not in text else ""


def without_empty_block(vocabulary: Vocabulary, prompt: EditedIds, tag: str) -> EditedIds:
    opener, closer = (re.escape(text.encode()) for text in (f"<{tag}>", f"</{tag}>"))
    data = vocabulary.join(prompt.ids)
    # The prefill's own opener is the last, and the template's block stands just before it.
    prefill = data.rfind(f"<{tag}>".encode())
    block = re.compile(rb"(?:%b\s*)?%b\s*\Z" % (opener, closer)).search(data, max(0, prefill - _REACH), max(0, prefill))
    if block is None:
        return prompt
    kept, size = len(prompt.ids), len(data)
    while size > block.start():
        kept -= 1
        size -= len(vocabulary[prompt.ids[kept]])
    tail = vocabulary.encode(data[size : block.start()] + data[block.end() :], vocabulary.special)
    return EditedIds(prompt.ids[:kept] + tail, prompt.origins[:kept] + prompt.origins[-1:] * len(tail))
