"""Find the quotes of a finished output, and give each the source's own whitespace."""

import functools
import json
import operator

from hf_ext.grammar.grammar import Grammar, quoted_text, schema_of
from hf_ext.grammar.schema.spans import Spans, find_spans, pointer_of
from hf_ext.results import ToolCall
from hf_ext.sequence.nesting import leaves
from hf_ext.tools.tool import Tool


def quote_answer(grammar: Grammar, answer: bytes) -> tuple[bytes, Spans]:
    """`answer` is valid. Raises `ValueError` if a quote is not in the source."""
    schema, source = schema_of(grammar), quoted_text(grammar)
    if schema is None or source is None:
        return answer, {}
    spans, exact = find_spans(schema.root, json.loads(answer), source), bytearray(answer)
    for path, start, end in reversed(list(leaves(answer))):
        if path in spans and answer[start] == ord('"'):
            exact[start:end] = json.dumps(source[slice(*spans[path])], ensure_ascii=False).encode()
    return bytes(exact), {pointer_of(path): (start, end) for path, (start, end) in spans.items()}


def quote_call(tool: Tool, call: ToolCall, index: int, source: str) -> Spans:
    """Changes the call's arguments in place. Raises `ValueError` if a quote is not in the source."""
    spans = find_spans(tool.schema.root, call.arguments, source)
    for (*outer, last), (start, end) in spans.items():
        holder = functools.reduce(operator.getitem, outer, call.arguments)  # type: ignore[arg-type]
        if isinstance(holder[last], str):  # type: ignore[index]
            holder[last] = source[start:end]  # type: ignore[index]
    return {f"/tool_calls/{index}/arguments{pointer_of(path)}": (start, end) for path, (start, end) in spans.items()}
