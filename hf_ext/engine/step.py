"""One pass for some tasks: choose its tokens, run the model, pick, and record."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

from hf_ext.engine.decoding import Decoding
from hf_ext.engine.memory.tree import Branch, Tree
from hf_ext.engine.model import evaluating
from hf_ext.engine.passes.batch import Batch, Feed
from hf_ext.engine.passes.hooks import watching
from hf_ext.engine.passes.media import compute_media
from hf_ext.engine.row import Pick
from hf_ext.engine.sampler import choose
from hf_ext.engine.scoring import Asked, Scoring, record_answers
from hf_ext.engine.work import Context, Task, Work

FEW_TOKENS = 32  # so many new tokens of a row never count as a prompt
_MOST_SCORED = 256  # rows of logits for one call's scoring


def branch_of(task: Task) -> Branch:
    assert task.branch is not None
    return task.branch


class TrainingBegan(Exception):
    """Another thread has switched dropout on during the pass, which must run again."""


@contextlib.contextmanager
def _using(context: Context) -> Iterator[None]:
    with evaluating(context.modules), watching(context.modules, context.tried_hooks):
        yield
        if any(module.training for module in context.modules):
            raise TrainingBegan


def has_media_next(tree: Tree, task: Task) -> bool:
    return task.media is not None and any(run.is_media for run in Batch(tree).lacking(branch_of(task))[:1])


def media_pass(tree: Tree, task: Task, at_any_cost: bool) -> bool:
    batch, context = Batch(tree), task.work.context
    run = batch.lacking(branch_of(task))[0]
    batch.add_run(run, len(run.tokens))
    batch.reserve(at_any_cost)
    with _using(context):
        compute_media(context.packed, batch)
    batch.commit()
    tree.trim(run)
    return True


class TextPass:
    """Reads up to `room` tokens of prompts, shared evenly among the calls. If it fails, no task has changed."""

    def __init__(self, tree: Tree, tasks: list[Task], room: int) -> None:
        self._tree, self._tasks, self._batch = tree, tasks, Batch(tree)
        self._picks: dict[Decoding, list[Pick]] = {}
        self._families: dict[Work, list[Feed]] = defaultdict(list)
        rows = [task for task in tasks if isinstance(task, Decoding)]
        self._add_prompts(room)
        for task in rows:
            if self._lacking(task) <= FEW_TOKENS:
                self._batch.add(branch_of(task), FEW_TOKENS)
        self._ready = [task for task in rows if not self._lacking(task)]

    def _lacking(self, task: Task) -> int:
        return sum(run.end - self._batch.reached(run) for run in self._batch.lacking(branch_of(task)))

    def _add_prompts(self, room: int) -> None:
        batch, reading, needs = self._batch, defaultdict[Work, list[Task]](list), defaultdict[Work, int](int)
        for task in self._tasks:
            if (lacking := self._lacking(task)) > FEW_TOKENS or isinstance(task, Scoring):
                reading[task.work].append(task)
                needs[task.work] += lacking
        for served, work in enumerate(sorted(reading, key=needs.__getitem__)):
            before, share, scored = len(batch.feeds), -(-room // (len(reading) - served)), 0
            for task in reading[work]:
                most = share
                if self._tree.layout.is_stepwise and share > 0:  # which reads a prompt quickly only in one go
                    most = self._lacking(task)
                if isinstance(task, Scoring):
                    most = min(most, self._lacking(task) - len(task.asked) + _MOST_SCORED - scored)
                added = batch.add(branch_of(task), most)
                share, room = share - added, room - added
                scored += max(0, len(task.asked) - self._lacking(task)) if isinstance(task, Scoring) else 0
            if isinstance(reading[work][0], Scoring) and len(batch.feeds) > before:
                self._families[work] = list(batch.feeds.values())[before:]

    def run(self, at_any_cost: bool) -> bool:
        """False if there was nothing to feed."""
        if not self._batch.size:
            return False
        try:
            self._draft()
            self._batch.reserve(at_any_cost)
            self._compute()
        except BaseException:
            for task in self._picks:
                self._tree.rewind(branch_of(task), len(task.tokens))
            raise
        return True

    def _draft(self) -> None:
        batch = self._batch
        for task in self._ready:
            with task.work.own_errors():
                self._picks[task] = task.draft(len(self._tasks), batch.size)
            if task in self._picks:
                drafted = self._picks[task][-1].tokens[task.padding :]
                self._tree.extend(branch := branch_of(task), drafted)
                batch.add(branch, len(drafted))
                batch.feeds[branch.tip].grows = True

    def _compute(self) -> None:
        batch, context = self._batch, self._tasks[0].work.context
        places = [(task, len(pick.tokens) - task.padding - 1) for task, own in self._picks.items() for pick in own]
        answered: dict[Scoring, int] = {}
        asked: list[Asked] = []
        for task in self._tasks:
            if isinstance(task, Scoring) and (count := len(task.asked) - self._lacking(task)) > 0:
                answered[task], asked = count, asked + task.asked[:count]
        wanted = [batch.index_of(branch_of(task), position) for task, position in places]
        wanted += [
            batch.index_of(branch_of(t), t.first_wanted + n) for t, size in answered.items() for n in range(size)
        ]
        with _using(context):
            logits = context.packed.logits(batch, _known(wanted), list(self._families.values()))
        for task, picks in self._picks.items():  # a GPU is still at work on the pass
            with task.work.own_errors():
                picks[0].pending_mask.fill()
        if asked:
            record_answers(logits[len(places) :], asked)
        picks = list(itertools.chain.from_iterable(self._picks.values()))
        outcomes = iter(choose(picks, logits[: len(picks)]) if picks else ())
        batch.commit()
        for scoring, count in answered.items():
            del scoring.asked[:count]
        for task, picks in self._picks.items():
            own, right = list(itertools.islice(outcomes, len(picks))), len(task.tokens)
            if task.work.error is None:
                with task.work.own_errors():
                    right = task.accept(picks, own)
            self._tree.rewind(branch_of(task), right)
        for run in batch.feeds:
            self._tree.trim(run)


def _known(indices: list[int | None]) -> list[int]:
    found = [index for index in indices if index is not None]
    assert len(found) == len(indices)
    return found
