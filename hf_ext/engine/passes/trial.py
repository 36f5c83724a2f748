"""Find out whether a model can be packed by trying it, once, on a few tokens against its own forward pass."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel, modeling_utils

from hf_ext.devices import autocast_dtype, input_device, out_of_memory, resident_weights
from hf_ext.engine.memory.layout import Layout
from hf_ext.engine.memory.tree import Branch, MediaSpan, Origin, Tree
from hf_ext.engine.passes import hooks
from hf_ext.engine.passes.batch import Batch
from hf_ext.engine.passes.forward import PackedModel
from hf_ext.engine.passes.interception import intercept
from hf_ext.engine.passes.media import compute_media, media_range, media_span, prompt_inputs
from hf_ext.engine.passes.survey import Survey, Unpackable
from hf_ext.prompts import Prompt

# The most that logits may differ, relative to their spread. Wrong positions or neighbours change them by far more.
_TOLERANCE_FLOAT32, _TOLERANCE_OTHERWISE = 2e-3, 0.1
_SHARE_OF_HOOKS_EFFECT = 0.1


@dataclass
class Trial:
    """What holds for a model until its modules change. `obstacle` says why it cannot be packed, if it cannot."""

    structure: Hashable
    changing_hooks: frozenset[int]
    layout: Layout = field(default_factory=Layout)
    obstacle: str | None = None
    media_obstacles: dict[frozenset[str], str | None] = field(default_factory=dict)  # by the kinds in a prompt
    engines: WeakValueDictionary[Hashable, Any] = field(default_factory=WeakValueDictionary)


_lock = threading.RLock()
_trials: WeakKeyDictionary[PreTrainedModel, dict[torch.dtype | None, Trial]] = WeakKeyDictionary()  # by autocast


def trial_of(model: PreTrainedModel) -> Trial:
    """`model` is in evaluation mode, and has no wrapper."""
    modules = list(model.modules())
    _try_new_hooks(model, modules)
    changing, autocast = hooks.changing_hooks(modules), autocast_dtype(input_device(model))
    structure = _structure(model, modules), changing, hooks.has_global_hooks()
    with _lock:
        known = _trials.setdefault(model, {})
        if autocast not in known or known[autocast].structure != structure:
            trial = Trial(structure, changing)
            trial.obstacle = _code_obstacle(model, modules) or _obstacle_in(lambda: _try_text(model, modules, trial))
            known[autocast] = trial
        return known[autocast]


def media_obstacle(model: PreTrainedModel, trial: Trial, prompt: Prompt) -> str | None:
    """The first prompt with each kind of media is tried too."""
    if prompt.media is None:
        return None
    if not 0 < media_range(model, prompt).stop < len(prompt.ids):
        return "its media have no placeholders, or no text after them"
    with _lock:
        if (kinds := frozenset(prompt.media.kinds)) not in trial.media_obstacles:
            packed = PackedModel(model, {} if trial.changing_hooks else hooks.bypass(list(model.modules())))
            own: list[Any] = []
            if obstacle := _obstacle_in(
                lambda: own.extend([media_span(packed, prompt), _own_media_logits(packed, prompt)])
            ):
                return obstacle  # which may be this prompt's alone
            trial.media_obstacles[kinds] = _obstacle_in(lambda: _try_media(packed, trial.layout, prompt, *own))
        return trial.media_obstacles[kinds]


def _try_new_hooks(model: PreTrainedModel, modules: list[torch.nn.Module]) -> None:
    """A steering hook may act only on passes of one token, and so never show itself in a packed one."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()  # where hooks count passes, and do not steer
    if hooks.meet_new_hooks([m for m in modules if not isinstance(m, PreTrainedModel) and m not in ends]):
        with contextlib.suppress(hooks.HookChangesValues), torch.inference_mode(False), torch.no_grad():
            ids = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
            with intercept(None), hooks.watching(modules, hooks.changing_hooks(modules)):
                model(input_ids=ids, use_cache=False)


def _structure(model: PreTrainedModel, modules: list[torch.nn.Module]) -> Hashable:
    config = model.config.get_text_config()
    parts = tuple((id(m), id(type(m).forward), id(vars(m).get("forward")), _is_compiled(m)) for m in modules)
    weights = frozenset((p.dtype, p.device) for p in resident_weights(model))
    settings = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "is_causal")]
    return parts, weights, *settings, config._attn_implementation, id(_attention_function(model))


def _attention_function(model: PreTrainedModel) -> Any:
    return modeling_utils.ALL_ATTENTION_FUNCTIONS.get(model.config.get_text_config()._attn_implementation)


def _is_compiled(module: torch.nn.Module) -> bool:
    """Packed passes change shape and depend on the host, so a compiler would trace them again and again."""
    return module._compiled_call_impl is not None or hasattr(module.forward, "get_compiler_config")


def _is_transformers_own(function: object) -> bool:
    return getattr(getattr(function, "func", function), "__module__", "").startswith("transformers.")


def _code_obstacle(model: PreTrainedModel, modules: list[torch.nn.Module]) -> str | None:
    """What a few tokens would not show."""
    attention = _attention_function(model)
    obstacles = {
        "the model is compiled": any(map(_is_compiled, modules)),
        "it has an attention function of your own": attention is not None and not _is_transformers_own(attention),
        "it prepares its own inputs": not _is_transformers_own(type(model).prepare_inputs_for_generation),
        "a forward hook is registered for all modules": hooks.has_global_hooks(),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _obstacle_in(attempt: Callable[[], None]) -> str | None:
    try:
        with torch.inference_mode(False), torch.no_grad():
            attempt()
    except Unpackable as obstacle:
        return str(obstacle)
    except Exception as error:
        if out_of_memory(error):
            raise
        return f"a packed pass of the model fails ({type(error).__name__}: {str(error)[:120]})"
    return None


def _try_text(model: PreTrainedModel, modules: list[torch.nn.Module], trial: Trial) -> None:
    """Three sequences, of which two begin alike."""
    size = model.get_input_embeddings().num_embeddings
    ids = size // 8 + np.arange(24).reshape(3, 8) * 37 % max(1, size // 8)
    ids[1, :4] = ids[0, :4]
    plain = PackedModel(model, hooks.bypass(modules))
    survey = Survey(plain, trial.layout)
    with intercept(survey.attend, plain.outer, survey.wrappers):
        expected = _own_logits(plain, ids, survey.cache)
    survey.finish(len(ids), passes=2)
    trial.layout.is_stepwise = bool(trial.layout.recurrent) and _forgets_its_state(plain, trial.layout, ids[0])
    if _error(_packed_logits(plain, trial.layout, ids), expected) > _tolerance(plain):
        raise Unpackable("a packed pass of the model gives other logits than its own")
    if trial.changing_hooks:
        _try_hooks(PackedModel(model), trial.layout, ids, expected)


def _forgets_its_state(packed: PackedModel, layout: Layout, ids: np.ndarray) -> bool:
    """Some layers start afresh when given several tokens. A state of NaN shows that in any precision."""
    tree = Tree(layout)
    branch = tree.open(Origin(None), ids, 0)
    _feed(packed, tree, {branch: 2})
    found = tree_leaves([getattr(layer, "recurrent_states", None) for layer in (branch.tip.state or {}).values()])
    states = [state.fill_(torch.nan) for state in found if isinstance(state, torch.Tensor)]
    return bool(states) and not _feed(packed, tree, {branch: len(ids)}).isnan().any()


def _try_hooks(hooked: PackedModel, layout: Layout, ids: np.ndarray, unhooked: torch.Tensor) -> None:
    """With all hooks in place, since one that changes values may rely on one that only looks."""
    try:
        with intercept(None, hooked.outer):
            expected = _own_logits(hooked, ids, hooked.new_cache())
    except (TypeError, KeyError, AttributeError):
        return  # they were written for the arguments of a packed pass, and would fail in transformers' loop
    error = _error(_packed_logits(hooked, layout, ids), expected)
    if error >= min(_tolerance(hooked), _SHARE_OF_HOOKS_EFFECT * _error(expected, unhooked)):
        raise Unpackable("a forward hook changes values, and may go by position")


def _own_logits(packed: PackedModel, ids: np.ndarray, cache: Any) -> torch.Tensor:
    """After each row's last two tokens, as `generate()` would get them: from the prompt, and from one step."""
    tokens, found = torch.tensor(ids, device=packed.device), []
    positions = torch.arange(ids.shape[1], device=packed.device).expand_as(tokens)
    for part in (slice(0, -1), slice(-1, None)):
        inputs = {"input_ids": tokens[:, part], packed.cache_name: cache}
        inputs |= {"position_ids": positions[:, part]} if packed.takes_positions else {}
        found.append(packed.model(**inputs, **packed.keeping(1)).logits[:, -1])
    return torch.cat(found)


def _packed_logits(packed: PackedModel, layout: Layout, ids: np.ndarray) -> torch.Tensor:
    tree, length = Tree(layout), ids.shape[1]
    branches = [tree.open(Origin(None), row[:-1], length - 2) for row in ids]
    _feed(packed, tree, {branches[0]: 2, branches[2]: 3})
    first = _feed(packed, tree, dict.fromkeys(branches, int(length)))
    for branch, row in zip(branches, ids, strict=True):
        tree.extend(branch, row)
    return torch.cat([first, _feed(packed, tree, dict.fromkeys(branches, 1))])


def _feed(packed: PackedModel, tree: Tree, sizes: dict[Branch, int]) -> torch.Tensor:
    """One pass. Return the logits after each branch that it completes."""
    batch = Batch(tree)
    for branch, size in sizes.items():
        batch.add(branch, size)
    batch.reserve(at_any_cost=True)
    ends = (batch.index_of(branch, branch.tip.end - 1) for branch in sizes)
    logits = packed.logits(batch, [index for index in ends if index is not None], [])
    batch.commit()
    return logits


def _own_media_logits(packed: PackedModel, prompt: Prompt) -> torch.Tensor:
    inputs = prompt_inputs(packed, prompt) | {packed.cache_name: packed.new_cache()}
    with intercept(None, packed.outer):
        inputs = packed.model.prepare_inputs_for_generation(is_first_iteration=True, use_cache=True, **inputs)
        return packed.model(**inputs | packed.keeping(1)).logits[:, -1]


def _try_media(packed: PackedModel, layout: Layout, prompt: Prompt, span: MediaSpan, expected: torch.Tensor) -> None:
    tree = Tree(layout)
    branch = tree.open(Origin(None), np.array(prompt.ids), len(prompt.ids) - 1, span)
    if span.start:
        _feed(packed, tree, {branch: span.start})
    batch = Batch(tree)
    batch.add_run(batch.lacking(branch)[0], span.end - span.start)
    batch.reserve(at_any_cost=True)
    compute_media(packed, batch)
    batch.commit()
    if _error(_feed(packed, tree, {branch: len(prompt.ids)}), expected) > _tolerance(packed):
        raise Unpackable("a packed pass after its media gives other logits than the model's own")


def _tolerance(packed: PackedModel) -> float:
    is_exact = (
        all(parameter.dtype in (torch.float32, torch.float64) for parameter in packed.model.parameters())
        and autocast_dtype(packed.device) is None
        and packed.device.type == "cpu"  # a GPU may multiply in TensorFloat-32
    )
    return _TOLERANCE_FLOAT32 if is_exact else _TOLERANCE_OTHERWISE


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The mean over the rows. Some models ban tokens in their logits."""
    bounded = functools.partial(torch.clamp, min=-1e4, max=1e4)
    found, expected = (bounded(logits.float().cpu().nan_to_num()) for logits in (found, expected))
    return float(((found - expected).std(1) / expected.std(1).clamp(min=1e-9)).mean())
