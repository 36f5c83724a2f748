"""Write the paths through a graph whose edges are expressions: as one expression, or as rules."""

from collections import defaultdict
from collections.abc import Hashable
from typing import TypeVar

from hf_ext.grammar.limits import StepCounter, depth_first
from hf_ext.grammar.tree import EMPTY, NOTHING, Name, Node, Rules, choice, concat, repeat

State = TypeVar("State", bound=Hashable)
Edges = dict[State, dict[State | None, Node]]  # by source, then by target; None is the end


def eliminate_states(graph: Edges[State], start: State, counter: StepCounter) -> Node:
    """The paths from `start` to the end. States go last first, so that paths share their endings."""
    order = depth_first({state: [to for to in out if to is not None] for state, out in graph.items()}, start)[0]
    edges = {state: dict(graph[state]) for state in order}
    sources: dict[State | None, dict[State, None]] = defaultdict(dict)
    for state in order:
        for target in edges[state]:
            sources[target][state] = None
    for state in order:
        leaving = edges.pop(state)
        loop = repeat(leaving.pop(state, NOTHING))
        leaving = {target: concat([loop, label]) for target, label in leaving.items()}
        for source in filter(edges.__contains__, sources[state]):
            counter.spend(4 * len(leaving))
            before = edges[source].pop(state)
            for target, label in leaving.items():
                edges[source][target] = choice([edges[source].get(target, NOTHING), concat([before, label])])
                sources[target][source] = None
    return leaving.get(None, NOTHING)


def left_linear(graph: Edges[State], start: State, name: str) -> Rules:
    """Rules in which `name` derives the paths from `start` to the end.

    An Earley parser takes constant time for each step of a left recursion, but for a right one, time that grows with
    the text.
    """
    names = {state: Name(f"{name} {number}") for number, state in enumerate(graph)}
    options: dict[str, list[Node]] = {name: [], **{reference.name: [] for reference in names.values()}}
    options[names[start].name].append(EMPTY)
    for source, leaving in graph.items():
        for target, label in leaving.items():
            options[name if target is None else names[target].name].append(concat([names[source], label]))
    return {rule: choice(parts) for rule, parts in options.items()}
