"""Join a model's engine, and settle what may be shared with its other callers."""

import contextlib
import threading
import time
import warnings
from collections.abc import Hashable, Iterator
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel

from hf_ext.devices import DeviceMode, input_device
from hf_ext.engine.drafts import Drafter
from hf_ext.engine.engine import Engine
from hf_ext.engine.fingerprint import settings_digest, weights_digest
from hf_ext.engine.passes.forward import PackedModel
from hf_ext.engine.passes.trial import Trial
from hf_ext.engine.prefix_cache import PrefixCache, keeper_for, release
from hf_ext.engine.work import Context

_lock, _reading = threading.Lock(), threading.Lock()
_versions: WeakKeyDictionary[PreTrainedModel, tuple[float, tuple[bytes, bytes]]] = WeakKeyDictionary()


def _version_of(model: PreTrainedModel) -> tuple[bytes, bytes]:
    """Callers who arrive together share one reading, provided that it began after they came."""
    arrived = time.perf_counter()
    with _reading:
        if model not in _versions or _versions[model][0] < arrived:
            _versions[model] = time.perf_counter(), (settings_digest(model), weights_digest(model))
        return _versions[model][1]


class Session:
    """`model` has no wrapper, and has passed its `trial`."""

    def __init__(self, model: PreTrainedModel, trial: Trial, prefix_cache: PrefixCache | None = None) -> None:
        self._model, mode = model, DeviceMode.current(input_device(model))
        with _lock:
            self.engine: Engine = trial.engines.get(mode) or Engine(trial.layout, mode)
            trial.engines[mode] = self.engine
        # To tell that another call's tokens still hold takes a read of all weights, which a lone call is spared.
        version: Hashable = object()
        self._settings, keeper = b"", None
        if trial.changing_hooks and prefix_cache is not None:
            warnings.warn(
                "prefix_cache= has no effect on this call: a forward hook changes values, which it cannot follow.",
                stacklevel=2,
            )
        elif not trial.changing_hooks and (prefix_cache is not None or self.engine.is_busy):
            version = self._settings, _ = _version_of(model)
            keeper = None if prefix_cache is None else keeper_for(prefix_cache, self.engine, version)
        self.context = Context(PackedModel(model), list(model.modules()), trial.changing_hooks, version, keeper)

    def new_drafter(self) -> Drafter | None:
        """A recurrent state cannot take back a wrong guess."""
        return None if self.engine.scheduler.tree.layout.recurrent else Drafter(self.context.packed.device)

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """If an adapter or a setting is switched meanwhile, the cache may hold tokens of both, and is emptied."""
        try:
            yield
        finally:
            if self.context.keeper is not None and settings_digest(self._model) != self._settings:
                release(self.engine, self.context.keeper)
