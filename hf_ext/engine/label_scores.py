"""Score labels, or any continuations of a prompt, on the route that is right for the model."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_ext.engine.label_trie import LabelTrie
from hf_ext.engine.loop_scorer import LoopScorer, PromptScorer
from hf_ext.engine.model import base_model, evaluating
from hf_ext.engine.obstacles import RESCALES, fixed_positions, has_own_generate, model_obstacle
from hf_ext.engine.passes.hooks import HookChangesValues
from hf_ext.engine.passes.media import media_span
from hf_ext.engine.passes.trial import media_obstacle, trial_of
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.scorer import EngineScorer
from hf_ext.engine.session import Session
from hf_ext.engine.token_tree import Node, Question
from hf_ext.prompts import Prompt

# These keep state outside their cache, or build their inputs in ways that only a whole pass satisfies.
_NO_FORKS = frozenset(
    ["cpmant", "minimax", "moshi", "prophetnet", "recurrent_gemma", "reformer", "rwkv", "xlm", "xlnet", "xlstm"]
)


class Continuations(NamedTuple):
    """`lead` stands between the prompt and each of the trie's labels. For an encoder-decoder, it is the start."""

    prompt: Prompt
    lead: list[int]
    trie: LabelTrie

    @property
    def longest(self) -> int:
        return len(self.prompt.ids) + len(self.lead) + max(map(len, self.trie.labels))


def label_scores(
    model: PreTrainedModel, asked: dict[int, Continuations], batch_size: int, prefix_cache: PrefixCache | None = None
) -> Generator[tuple[int, np.ndarray], None, None]:
    """Yield each item's number and scores, in any order. The model is in evaluation mode."""
    left, base = dict(asked), base_model(model)
    while True:
        obstacles = {number: _obstacle(model, item.longest, item.prompt) for number, item in left.items()}
        if not (ours := {number: left[number] for number, obstacle in obstacles.items() if obstacle is None}):
            break
        try:
            with (session := Session(base, trial_of(base), prefix_cache)).checked():
                for number, scores in _engine_scores(session, ours, batch_size):
                    del left[number]
                    yield number, scores
        except HookChangesValues:  # so the model has to be tried again, with that hook
            continue
    if left and prefix_cache is not None:
        warnings.warn(f"prefix_cache= has no effect on prompt {min(left)}: {obstacles[min(left)]}.", stacklevel=2)
    for number, item in left.items():
        with torch.no_grad():
            scorer = PromptScorer(model, *item, batch_size)
            scores = (
                scorer.by_level()
                if len(item.trie.labels) > 1 and _forks_its_cache(model, item.longest)
                else scorer.by_pairs()
            )
        yield number, scores


class RoutedScorer:
    """A `Scorer` for a decoder, and sequences of up to `longest` tokens."""

    def __init__(self, model: PreTrainedModel, longest: int, batch_size: int, may_pack: bool) -> None:
        self.root, self._model, self._longest, self._may_pack = Node(), model, longest, may_pack
        self._loop = LoopScorer(model, _forks_its_cache(model, longest), batch_size)
        self._chosen: EngineScorer | LoopScorer | None = None

    def answer(self, questions: Iterable[Question]) -> None:
        questions = list(questions)
        with evaluating(self._model):
            while True:
                if self._chosen is None:
                    packs, base = self._may_pack and not _obstacle(self._model, self._longest), base_model(self._model)
                    self._chosen = EngineScorer(Session(base, trial_of(base))) if packs else self._loop
                try:
                    return self._chosen.answer(questions)
                except HookChangesValues:
                    self._chosen = None

    def keep_only(self, node: Node) -> None:
        (self._chosen or self._loop).keep_only(node)


def _obstacle(model: PreTrainedModel, longest: int, prompt: Prompt | None = None) -> str | None:
    base = base_model(model)
    if has_own_generate(model):
        return "the model has a generate() of its own"
    if obstacle := model_obstacle(model, False) or (RESCALES if longest > fixed_positions(base) else None):
        return obstacle
    trial = trial_of(base)
    return trial.obstacle or (None if prompt is None else media_obstacle(base, trial, prompt))


def _forks_its_cache(model: PreTrainedModel, longest: int) -> bool:
    base = base_model(model)
    if model.config.is_encoder_decoder:
        return not getattr(model, "peft_config", None) or not model.active_peft_config.is_prompt_learning
    is_usual = model_obstacle(model, False) is None and not has_own_generate(model)
    return is_usual and longest <= fixed_positions(base) and base.config.model_type not in _NO_FORKS


def _engine_scores(
    session: Session, asked: dict[int, Continuations], batch_size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """In an order that brings together prompts which begin alike."""
    scorer = EngineScorer(session)
    texts = sorted(
        (number for number in asked if asked[number].prompt.media is None), key=lambda n: asked[n].prompt.ids
    )
    batches = [texts[first : first + batch_size] for first in range(0, len(texts), batch_size)]
    for batch in batches + [[number] for number in asked if asked[number].prompt.media is not None]:
        root, first = Node(), asked[batch[0]].prompt
        questions: dict[int, dict[int, Question]] = {}  # by number and edge
        for number in batch:
            prompt, lead, trie = asked[number]
            end = root.then(prompt.ids + lead)
            questions[number], pending = {}, [(end, trie.root)]
            while pending:
                node, branch = pending.pop()
                questions[number] |= {edge: Question(node, (token,)) for token, edge in branch.edges.items()}
                pending += [(node.then([child.token]), child) for child in reversed(branch.children)]
        media = None if first.media is None else media_span(session.context.packed, first)
        scorer.answer((question for own in questions.values() for question in own.values()), media)
        scorer.keep_only(end)
        yield from ((n, np.array([own[edge].logprob for edge in range(len(own))])) for n, own in questions.items())
