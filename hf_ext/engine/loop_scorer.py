"""Score continuations with the model's own forward pass and cache, where it cannot be packed."""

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
from hf_ext.engine.label_trie import LabelTrie, score_edges
from hf_ext.engine.memory.tree import common_prefix
from hf_ext.engine.model import CACHE_NAMES, base_model
from hf_ext.engine.token_tree import Node, Question, cut_branches, unanswered
from hf_ext.prompts import Prompt
from hf_ext.prompts.media import media_inputs


class LoopScorer:
    """Keeps no keys or values, so it reads a prompt again for each round of questions."""

    _LONGEST_TAIL = 128  # tokens that are fed one at a time; a node further from its neighbours gets its own prompt

    def __init__(self, model: PreTrainedModel, caches: bool, batch_size: int) -> None:
        self._model, self._caches, self._batch_size = model, caches, batch_size

    def keep_only(self, node: Node) -> None:
        cut_branches(node)

    @torch.no_grad()
    def answer(self, questions: Iterable[Question]) -> None:
        wanted = unanswered(questions)
        ids = {node: [step.token for step in node.path()] for node in wanted}
        for shared, nodes in self._neighbours(ids):
            labels = list(dict.fromkeys((*ids[n][shared:], t) for n in nodes for choice in wanted[n] for t in choice))
            trie, prompt = LabelTrie(labels), Prompt(ids[nodes[0]][:shared], begins_text=False)
            scorer = PromptScorer(self._model, prompt, [], trie, self._batch_size)
            scores = scorer.by_level() if self._caches else scorer.by_pairs()
            ends = {label[:-1]: branch for label, branch in zip(labels, trie.ends, strict=True)}
            for node in nodes:
                edges = ends[tuple(ids[node][shared:])].edges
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


class PromptScorer:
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
            ids = self._tensor([[branch.token] for branch in branches])
            inputs: dict[str, Any] = {"input_ids": ids}
            if self._needs_positions:
                position = len(self._prompt.ids) + len(self._lead) + branches[0].depth - 1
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
        for branch in dict.fromkeys(self._trie.ends):
            if not branch.children:
                by_length[branch.depth].append(branch)
        for length, ends in by_length.items():
            for first in range(0, len(ends), self._batch_size):
                batch = ends[first : first + self._batch_size]
                logits = self._whole([end.prefix for end in batch], use_cache=False).logits
                logits, branches = logits[:, -length - 1 :].flatten(0, 1), [b for end in batch for b in end.path()]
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
