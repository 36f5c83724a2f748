"""Score labels, or any continuations of a prompt, in the fastest way that is right for the model."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_ext.devices import input_device
from hf_ext.engine.architectures import can_pack, has_own_generate, model_obstacle
from hf_ext.engine.label_trie import Branch, LabelTrie, score_edges
from hf_ext.engine.model import CACHE_NAMES, base_model
from hf_ext.engine.packed import common_prefix
from hf_ext.engine.token_tree import Node, Question, Scorer, cut_branches, unanswered
from hf_ext.engine.tree_scorer import TreeScorer
from hf_ext.prompts import Prompt
from hf_ext.prompts.media import media_inputs


def label_scores(
    model: PreTrainedModel, prompts: dict[int, Prompt], lead: list[int], trie: LabelTrie, batch_size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each prompt's number and scores. `lead` stands before the labels: for an encoder-decoder, its start."""
    longest = max(len(prompt.ids) for prompt in prompts.values()) + len(lead) + max(map(len, trie.labels))
    if model.config.is_encoder_decoder:
        caches, packs = (
            not getattr(model, "peft_config", None) or not model.active_peft_config.is_prompt_learning,
            False,
        )
    else:
        caches = _forks_its_cache(model, longest)
        packs = caches and can_pack(model)
    texts = {number: prompt.ids + lead for number, prompt in prompts.items() if packs and prompt.media is None}
    if texts:
        yield from _tree_scores(TreeScorer(base_model(model), keeps_branches=False), texts, trie, batch_size)
    for number, prompt in prompts.items():
        if number not in texts:
            with torch.no_grad():
                scorer = _PromptScorer(model, prompt, lead, trie, batch_size)
                scores = scorer.by_level() if caches else scorer.by_pairs()
            yield number, scores


def scorer_for(model: PreTrainedModel, longest: int, batch_size: int, may_pack: bool) -> Scorer:
    """For a decoder, and sequences of up to `longest` tokens."""
    caches = _forks_its_cache(model, longest)
    if caches and may_pack and can_pack(model):
        return TreeScorer(base_model(model), keeps_branches=True)
    return _UnpackedScorer(model, caches, batch_size)


def _forks_its_cache(model: PreTrainedModel, longest: int) -> bool:
    return model_obstacle(model, False, longest) is None and not has_own_generate(model)


def _tree_scores(
    scorer: Scorer, prompts: dict[int, list[int]], trie: LabelTrie, batch_size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """In an order that brings together prompts which begin alike."""
    order = sorted(prompts, key=prompts.__getitem__)
    for first in range(0, len(order), batch_size):
        questions: dict[int, dict[int, Question]] = {}  # by prompt and edge
        for number in order[first : first + batch_size]:
            end = scorer.root.then(prompts[number])
            nodes = ((end.then(prefix), branch) for prefix, branch in trie.branches.items())
            questions[number] = {e: Question(node, (t,)) for node, branch in nodes for t, e in branch.edges.items()}
        scorer.answer(question for own in questions.values() for question in own.values())
        yield from ((n, np.array([own[edge].logprob for edge in range(trie.size)])) for n, own in questions.items())
        scorer.keep_only(end)


class _UnpackedScorer:
    """Keeps no keys or values, so it reads a prompt again for each round of questions."""

    _LONGEST_TAIL = 128  # tokens that are fed one at a time; a node further from its neighbours gets its own prompt

    def __init__(self, model: PreTrainedModel, caches: bool, batch_size: int) -> None:
        self.root, self._model, self._caches, self._batch_size = Node(), model, caches, batch_size

    def keep_only(self, node: Node) -> None:
        cut_branches(node)

    @torch.no_grad()
    def answer(self, questions: Iterable[Question]) -> None:
        wanted = unanswered(questions)
        ids = {node: [step.token for step in node.path()] for node in wanted}
        for shared, nodes in self._neighbours(ids):
            labels = list(dict.fromkeys((*ids[n][shared:], t) for n in nodes for choice in wanted[n] for t in choice))
            trie, prompt = LabelTrie(labels), Prompt(ids[nodes[0]][:shared], begins_text=False)
            scorer = _PromptScorer(self._model, prompt, [], trie, self._batch_size)
            scores = scorer.by_level() if self._caches else scorer.by_pairs()
            for node in nodes:
                edges = trie.branches[tuple(ids[node][shared:])].edges
                for choice in wanted[node]:
                    node.logprobs[choice] = float(np.logaddexp.reduce(scores[[edges[token] for token in choice]]))

    def _neighbours(self, ids: dict[Node, list[int]]) -> Iterator[tuple[int, list[Node]]]:
        """Groups of nodes, each with the length of the prefix that they share."""
        group, shared, longest = list[Node](), 0, 0
        for node in sorted(ids, key=ids.__getitem__):
            common = min(shared, common_prefix(np.array(ids[group[0]]), np.array(ids[node]))) if group else 0
            if common and max(longest, node.length) - common <= self._LONGEST_TAIL:
                group, shared, longest = [*group, node], common, max(longest, node.length)
                continue
            if group:
                yield shared, group
            group, shared, longest = [node], node.length, node.length
        if group:
            yield shared, group


class _PromptScorer:
    """Runs one prompt, with up to `batch_size` labels or branches in a pass. No row is padded."""

    def __init__(
        self, model: PreTrainedModel, prompt: Prompt, lead: list[int], trie: LabelTrie, batch_size: int
    ) -> None:
        self._model, self._prompt, self._lead, self._trie, self._batch_size = model, prompt, lead, trie, batch_size
        self._device, self._scores = input_device(model), np.empty(trie.size)
        accepted = inspect.signature(base_model(model).forward).parameters
        self._trims_logits = "logits_to_keep" in accepted
        # Some models do not count positions from their cache. Those with images have their own way to count.
        self._needs_positions = "position_ids" in accepted and prompt.media is None

    def by_level(self) -> np.ndarray:
        """Read the prompt once, and then fork its cache along the trie, as beam search would."""
        output = self._whole([()], use_cache=True)
        name = next((name for name in CACHE_NAMES if isinstance(output.get(name), Cache)), None)
        if name is None:
            return self.by_pairs()
        score_edges(output.logits[:, -1], [self._trie.root], [self._scores])
        encoded = output.get("encoder_last_hidden_state")
        levels = [(output[name], [(0, child) for child in self._trie.root.children])]
        while levels:
            cache, waiting = levels.pop()
            if not waiting:
                continue
            if rest := waiting[self._batch_size :]:
                levels.append((copy.deepcopy(cache), rest))
            rows, branches = map(list, zip(*waiting[: self._batch_size], strict=True))
            cache.reorder_cache(self._tensor(rows))
            ids = self._tensor([branch.prefix[-1:] for branch in branches])
            inputs: dict[str, Any] = {"input_ids": ids}
            if self._needs_positions:
                position = len(self._prompt.ids) + len(self._lead) + len(branches[0].prefix) - 1
                inputs["position_ids"] = torch.full_like(ids, position)
            if encoded is not None:
                inputs = {
                    "decoder_input_ids": ids,
                    "encoder_outputs": BaseModelOutput(encoded.expand(len(ids), -1, -1)),
                }
            logits = self._model(**inputs, **{name: cache}, use_cache=True, return_dict=True).logits
            score_edges(logits[:, -1], branches, [self._scores] * len(branches))
            levels.append((cache, [(row, child) for row, branch in enumerate(branches) for child in branch.children]))
        return self._scores

    def by_pairs(self) -> np.ndarray:
        """Read the prompt again for each label, where the model has no cache that can be forked."""
        by_length = defaultdict(list)
        for prefix, branch in self._trie.branches.items():
            if not branch.children:
                by_length[len(prefix)].append(prefix)
        for length, prefixes in by_length.items():
            for first in range(0, len(prefixes), self._batch_size):
                batch = prefixes[first : first + self._batch_size]
                logits = self._whole(batch, use_cache=False).logits[:, -length - 1 :].flatten(0, 1)
                branches: list[Branch] = [self._trie.branches[row[:n]] for row in batch for n in range(length + 1)]
                score_edges(logits, branches, [self._scores] * len(branches))
        return self._scores

    def _whole(self, prefixes: list[tuple[int, ...]], use_cache: bool) -> Any:
        """The model's output for the prompt with each of these prefixes of labels, which have one length."""
        model, ids = self._model, self._tensor([self._prompt.ids] * len(prefixes))
        following = self._tensor([[*self._lead, *prefix] for prefix in prefixes])
        inputs: dict[str, Any] = {"logits_to_keep": len(prefixes[0]) + 1} if self._trims_logits else {}
        side: Literal["left", "right"] = "right" if model.config.is_encoder_decoder else "left"
        if self._prompt.media is not None:
            inputs |= media_inputs([self._prompt.media] * len(ids), ids, torch.ones_like(ids), side, model.dtype)
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = following
        else:
            ids = torch.cat([ids, following], 1)
            if self._needs_positions and use_cache:  # as `generate` does, whatever the model would count from
                inputs["position_ids"] = torch.arange(ids.shape[1], device=self._device)[None]
            for name in [name for name in inputs if name.endswith("token_type_ids")]:  # 0 marks text
                inputs[name] = torch.cat([inputs[name], torch.zeros_like(following)], 1)
        return model(
            input_ids=ids, attention_mask=torch.ones_like(ids), **inputs, use_cache=use_cache, return_dict=True
        )

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)
