"""Check a finished answer against its grammar, apart from how it was generated."""

import itertools
from collections.abc import Sequence
from typing import Any

from hf_ext.grammar import matchers
from hf_ext.grammar.grammar import Grammar, compiled_of, schema_of
from hf_ext.grammar.state import consume
from hf_ext.tokens import Vocabulary


def parse_answer(
    grammar: Grammar, vocabulary: Vocabulary, answer: Sequence[bytes | int], cut: bool, token_ids: Sequence[int] = ()
) -> Any:
    """Return the answer's value, or raise `ValueError` with the reason.

    `answer` is runs of bytes, and the ids of special tokens, which a Lark grammar can ask for. `cut` says
    that the length limit ended it. `token_ids` is how the model spelled it, which matters if the grammar names tokens.
    """
    text = b"".join(part for part in answer if isinstance(part, bytes)).decode()
    if (schema := schema_of(grammar)) is not None:
        value = schema.parse(text)
        if cut and text[-1].isdigit():
            raise ValueError("the number may have had more digits")
        return value
    matcher = matchers.new_matcher(vocabulary, compiled := compiled_of(grammar))
    if compiled.tokens:
        data = b"".join(part if isinstance(part, bytes) else vocabulary[part] for part in answer)
        ended = [*token_ids, len(vocabulary)]
        if vocabulary.join(token_ids) == data and matcher.validate_tokens(ended) == len(ended):
            return text
    for is_text, run in itertools.groupby(answer, key=lambda part: isinstance(part, bytes)):
        if is_text:
            fits = consume(matcher, vocabulary, b"".join(part for part in run if isinstance(part, bytes)))
        else:
            fits = all(matcher.try_consume_tokens([part]) for part in run if isinstance(part, int))
        if not fits:
            raise ValueError("it does not match the grammar")
    if not matcher.is_accepting():
        raise ValueError("it is only the beginning of a match")
    return text
