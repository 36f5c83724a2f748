"""Put questions about text to a model, from many tasks at once, so that they share its passes."""

import functools
import math
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from hf_ext.engine.token_tree import Choice, Node, Question, Scorer
from hf_ext.tokens import Vocabulary

_T = TypeVar("_T")
_U = TypeVar("_U")

# A task yields questions, and goes on once they are answered.
Asking = Generator[list[Question], None, _T]


class Speller:
    """Turns text into nodes and questions. No text becomes a special token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.tokens = functools.lru_cache(2**14)(lambda text: vocabulary.encode(text.encode()))
        self._longer = functools.cache(lambda token: tuple(vocabulary.starting_with(vocabulary[token])))

    def after(self, node: Node, text: str) -> Node:
        return node.then(self.tokens(text))

    def questions(self, node: Node, text: str, may_run_on: bool = False) -> list[Question]:
        """One for each token. With `may_run_on`, the last may be any token that begins like it, as `",` does `"`."""
        questions, tokens = [], self.tokens(text)
        for index, token in enumerate(tokens):
            node = node.then(tokens[index - 1 : index] if index else ())
            choice: Choice = self._longer(token) if may_run_on and index == len(tokens) - 1 else (token,)
            questions.append(Question(node, choice))
        return questions


def logprob(questions: Iterable[Question]) -> float:
    return sum(question.logprob for question in questions)


def together(tasks: Iterable[Asking[_T]]) -> Asking[list[_T]]:
    running, results = dict(enumerate(tasks)), {}
    while running:
        questions: list[Question] = []
        for number, task in list(running.items()):
            try:
                questions += next(task)
            except StopIteration as end:
                results[number] = end.value
                del running[number]
        if running:
            yield questions
    return [results[number] for number in range(len(results))]


def both(first: Asking[_T], second: Asking[_U]) -> Asking[tuple[_T, _U]]:
    tasks: list[Asking[Any]] = [first, second]
    one, other = yield from together(tasks)
    return one, other


def run(task: Asking[_T], scorer: Scorer) -> _T:
    while True:
        try:
            questions = next(task)
        except StopIteration as end:
            return end.value
        scorer.answer(questions)
        if any(math.isnan(question.logprob) for question in questions):
            raise RuntimeError("The model's scores are NaN. Check its dtype.")
