"""Choose many rows' tokens at once. The device's work depends on how many settings differ, not on the rows."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from hf_ext import kernels
from hf_ext.devices import send
from hf_ext.engine.logprobs import allowed_mass, gather_scores, read_scores
from hf_ext.engine.row import Pick
from hf_ext.results import TokenScore
from hf_ext.sequence.masks import argmax, may_end, send_masks, share_eos, stack

_Key = TypeVar("_Key", bound=Hashable)


class Outcome(NamedTuple):
    token: int
    starved: bool  # no token that the pick allows had a finite score
    likeliest: int  # before the mask, if the pick is watched
    surprisal: float  # 0 unless the row is in its watermark's opening
    score: TokenScore | None = None


def choose(picks: list[Pick], logits: torch.Tensor) -> list[Outcome]:
    counts = {i: count for i, pick in enumerate(picks) if (count := pick.row.rules.logprobs) is not None}
    if not counts:
        return _choose(picks, logits)
    scored = logits if len(counts) == len(picks) else logits[send(np.array([*counts]), logits.device)]
    logprobs = scored.float().log_softmax(1)  # first, since the logits are adjusted in place
    outcomes = _choose(picks, logits)
    tokens = send(np.array([outcomes[i].token for i in counts]), logits.device)
    masks = [picks[i].mask for i in counts]
    free = all(mask is None for mask in masks)
    allowed = allowed_mass(logprobs, None if free else send(stack(masks, logits.shape[1]), logits.device))
    scores = read_scores(*gather_scores(logprobs, tokens, max(counts.values()), allowed), [*counts.values()])
    for i, score in zip(counts, scores, strict=True):
        outcomes[i] = outcomes[i]._replace(score=score)
    return outcomes


def _choose(picks: list[Pick], logits: torch.Tensor) -> list[Outcome]:
    scores, device = _adjusted(picks, logits.float()), logits.device
    results, order = [], []
    openings: list[int] = []  # the picks whose surprisals follow all tokens and flags in the copy to the host
    surprisals = []
    # Temperature is applied apart, so that rows which differ only there share a kernel call.
    for (truncation, _), members in _groups(picks, _kind).items():
        group = [picks[i] for i in members]
        part = scores if len(group) == len(picks) else scores[send(np.array(members), device)]
        masks, mask = [pick.mask for pick in group], None
        likeliest = argmax(part) if any(pick.watched for pick in group) else None
        if any(mask is not None for mask in masks):
            mask = send_masks(part, masks, [pick.number_part for pick in group], group[0].row.rules.ends)
        if truncation is not None:
            temperatures = [pick.row.rules.sampling.temperature for pick in group]
            if len(set(temperatures)) > 1:
                part = part / send(np.array(temperatures, np.float32), device)[:, None]
            else:
                truncation = dataclasses.replace(truncation, temperature=temperatures[0])
            tokens, starved = kernels.sample(part, mask, truncation, send(noise_of(group), device))
            if opening := [i for i, pick in enumerate(group) if pick.row.in_opening]:
                at = send(np.array(opening), device)
                nats = kernels.surprisals(part[at], None if mask is None else mask[at], truncation, tokens[at])
                surprisals.append(nats.view(torch.int32))
                openings += [members[i] for i in opening]
        elif mask is not None:
            part, starved = kernels.apply_mask(part, mask)
            tokens = argmax(part)
        else:
            tokens = argmax(part)
            starved = torch.zeros_like(tokens)
        results.append(torch.stack([tokens, starved, tokens if likeliest is None else likeliest]))
        order += members
    joined = torch.cat(results, dim=1).view(-1)
    on_host = (torch.cat([joined, *surprisals]) if surprisals else joined).cpu().numpy()  # the step's only wait
    chosen, flags, wanted = on_host[: len(joined)].reshape(3, -1)[:, np.argsort(order)]
    spent = np.zeros(len(picks))
    spent[openings] = on_host[len(joined) :].astype(np.int32).view(np.float32)
    return list(map(Outcome, chosen.tolist(), flags.astype(bool).tolist(), wanted.tolist(), spent.tolist()))


def noise_of(picks: list[Pick]) -> np.ndarray:
    """Each pick's stream of noise. It is found on the host, where the tokens are."""
    streams = []
    for row, tokens, *_ in picks:
        ids, end, label = map(torch.from_numpy, (tokens[None], np.array([len(tokens)]), np.array([row.rules.label])))
        streams.append(kernels.noise_streams(ids, end, label, row.noise).numpy())
    return np.concatenate(streams)


def _kind(pick: Pick) -> tuple[kernels.Truncation | None, int]:
    """Overlapping calls may have different tokenizers."""
    rules = pick.row.rules
    return rules.sampling.cut_offs, id(rules.ends and rules.ends.vocabulary)


def _groups(picks: list[Pick], key: Callable[[Pick], _Key]) -> dict[_Key, list[int]]:
    groups = defaultdict(list)
    for i, pick in enumerate(picks):
        groups[key(pick)].append(i)
    return groups


def _adjusted(picks: list[Pick], scores: torch.Tensor) -> torch.Tensor:
    """Apply biases, bans and the repetition penalty, in place where possible."""
    early, late = zip(*(pick.row.biases(pick.tokens) for pick in picks), strict=True)
    add_biases(scores, early)
    if penalised := [i for i, pick in enumerate(picks) if pick.row.rules.sampling.repetition_penalty != 1]:
        seen = [penalised_tokens(picks[i]) for i in penalised]
        counts = list(map(len, seen))
        places = tuple(send(np.stack([np.repeat(penalised, counts), np.concatenate(seen)]), scores.device))
        penalties = np.array([picks[i].row.rules.sampling.repetition_penalty for i in penalised], np.float32)
        scores[places] = penalise(scores[places], send(np.repeat(penalties, counts), scores.device))
    add_biases(scores, late)
    for ends, members in _groups(picks, lambda pick: pick.row.rules.ends if pick.bound else None).items():
        if ends is not None and (ending := [i for i in members if may_end(picks[i].mask, ends)]):
            scores = share_eos(scores, send(np.isin(np.arange(len(picks)), ending), scores.device), ends)
    return scores


def penalised_tokens(pick: Pick) -> np.ndarray:
    starts = pick.row.rules.sampling.penalty_starts
    return np.unique(pick.tokens[starts[pick.row.index] if starts else 0 :])


def penalise(scores: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    return torch.where(scores < 0, scores * penalties, scores / penalties)


def add_biases(scores: torch.Tensor, biases: tuple[dict[int, float], ...]) -> None:
    if any(biases):
        rows = np.repeat(np.arange(len(biases)), list(map(len, biases)))
        tokens = np.concatenate([np.fromiter(row, np.int64) for row in biases])
        amounts = np.concatenate([np.fromiter(row.values(), np.float32) for row in biases])
        scores[tuple(send(np.stack([rows, tokens]), scores.device))] += send(amounts, scores.device)
