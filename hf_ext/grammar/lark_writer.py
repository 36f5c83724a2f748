"""Write a compiled grammar in llguidance's dialect of Lark. Nothing of ours reads that text again."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from hf_ext.grammar import tree
from hf_ext.grammar.limits import MAX_CHAIN, depth_first, limit_chain
from hf_ext.grammar.ranges import SURROGATES, Ranges, invert
from hf_ext.grammar.tree import Both, Chars, Choice, Concat, Controlled, Name, Node, Not, Repeat, Rules, Terminal, Text

if TYPE_CHECKING:
    from hf_ext.grammar.compiled import Compiled

_MAX_NESTING = 8  # llguidance refuses deep parentheses, so what lies deeper gets a name
_SHORT = 24  # characters that are written out again rather than named
_LANDMARKS = 20  # one rule in so many is listed by `_innermost_first`
_QUANTIFIERS = {(0, None): "*", (1, None): "+", (0, 1): "?"}


def write_lark(grammar: "Compiled", spell_token: Callable[[str], str]) -> str:
    """`spell_token` gives the text for the reference of a `Token`."""
    return _Writer(grammar, spell_token).write()


class _Writer:
    def __init__(self, grammar: "Compiled", spell_token: Callable[[str], str]) -> None:
        self._grammar, self._spell_token = grammar, spell_token
        self._lines = [f"%llguidance {options}" for options in grammar.options]
        self._defined: dict[tuple[str, str], str] = {}
        self._names: dict[str, str] = {}
        self._regular: dict[Node, str] = {}  # the text of each part of a terminal

    def write(self) -> str:
        rules = self._grammar.rules
        nodes = tree.walk(Name("start"), parts=tree.through(rules))
        is_parametric = {node.name: bool(node.value) for node in nodes if isinstance(node, Name)}
        if len(is_parametric) > MAX_CHAIN // 2:
            rules = {**rules, "start": Choice((_innermost_first(rules, is_parametric), rules["start"]))}
        self._names = {name: f"r{n}_{re.sub('[^a-z0-9]', '_', name.lower())}" for n, name in enumerate(is_parametric)}
        self._names["start"] = "start"
        self._regular = self._spell([part for node in nodes for part in _expressions_of(node)], "T")
        plain = self._spell([rules[name] for name in is_parametric if not is_parametric[name]], "g")
        # A group of a parametric rule reads the rule's parameter, and so has to stay in it.
        parametric = self._spell([rules[name] for name in is_parametric if is_parametric[name]], "")
        for name, own in self._names.items():
            if is_parametric[name]:
                self._lines.append(f"{own}::_: {parametric[rules[name]]}")
            else:
                self._lines.append(f"{own}: {plain[rules[name]]}")
        return "\n".join(self._lines)

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        if (key := (prefix + attributes, body)) not in self._defined:
            self._defined[key] = f"{prefix}{len(self._defined)}"
            self._lines.append(f"{self._defined[key]}{attributes}: {body}")
        return self._defined[key]

    def _spell(self, roots: list[Node], prefix: str) -> dict[Node, str]:
        """The text of every node. Given a `prefix`, those that are shared or deep are defined under a name."""
        nodes = tree.walk(*roots)
        parents = Counter(itertools.chain.from_iterable(map(tree.children, nodes)))
        spelled: dict[Node, str] = {}
        nesting: dict[Node, int] = {}  # only for what needs parentheses

        def part(node: Node, bare: tuple[type, ...] = ()) -> str:
            return f"({spelled[node]})" if node in nesting and not isinstance(node, bare) else spelled[node]

        for node in nodes:
            if not (children := tree.children(node)):
                spelled[node] = self._leaf(node)
                if parents[node] > 1 and isinstance(node, Chars | tree.Regex) and len(spelled[node]) > _SHORT:
                    spelled[node] = self._define("T", spelled[node])
                continue
            match node:
                case Concat():
                    text = " ".join(
                        each if isinstance(each, str) else part(each, (Concat, Repeat)) for each in _runs(node)
                    )
                case Choice():
                    text = " | ".join(dict.fromkeys(map(spelled.__getitem__, children)))
                case Both():
                    text = " & ".join(map(part, children))
                case Not():
                    text = f"~{part(node.body)}"
                case _:
                    assert isinstance(node, Repeat)
                    counts = f"{{{node.least},{node.most or ''}}}"
                    text = part(node.body) + _QUANTIFIERS.get((node.least, node.most), counts)
            depth = 1 + max([nesting.get(child, 0) for child in children])
            if prefix and (depth >= _MAX_NESTING or (parents[node] > 1 and len(text) > _SHORT)):
                spelled[node] = self._define(prefix, text)
            else:
                spelled[node], nesting[node] = text, depth
        return spelled

    def _leaf(self, node: Node) -> str:
        match node:
            case Terminal():
                return self._terminal(node.body)
            case Name():
                return f"{self._names[node.name]}::{node.value}" if node.value else self._names[node.name]
            case Text():
                return json.dumps(node.text)
            case Chars():
                return json.dumps(letter) if (letter := _letters(node)) else _class(node.ranges)
            case tree.Regex():
                return _between_slashes(node.source)
            case tree.Condition():
                return f'"" %if {node.source}'
            case tree.Directive():
                return f"%{node.kind} {node.source}"
            case tree.Token():
                return self._spell_token(node.reference)
            case tree.Embedded():
                return f"%lark {{\n{write_lark(node.grammar, self._spell_token)}\n}}"
            case tree.Slot():
                filled = tree.ANY_TEXT if self._grammar.source is None else node.fill(self._grammar.source)
                return self._define("T", self._spell([filled], "T")[filled])
            case Controlled():
                pairs = (
                    (key, value if isinstance(value, str) else self._terminal(value)) for key, value in node.attributes
                )
                attributes = ", ".join(f"{key}={value}" if value else key for key, value in pairs)
                is_native = isinstance(node.body, tree.Directive | tree.Embedded)
                body = self._regular[node.body] if is_native else self._terminal(node.body)
                return self._define("c", body, f"[{attributes}]")
        assert node is tree.NOTHING
        return _class(())

    def _terminal(self, body: Node) -> str:
        return json.dumps(body.text) if isinstance(body, Text) else self._define("T", self._regular[body])


def _innermost_first(rules: Rules, is_parametric: dict[str, bool]) -> Node:
    """An option that never matches. llguidance meets the rules in its order, and so recurses less deeply."""
    graph = {name: tree.names_in(rules[name]) for name in is_parametric}
    landmarks = depth_first(graph, "start")[0][:-1:_LANDMARKS]
    limit_chain(graph | {"start": landmarks + graph["start"]})
    return Concat((tree.NOTHING, *(Name(name, value="0x0" if is_parametric[name] else "") for name in landmarks)))


def _expressions_of(leaf: Node) -> list[Node]:
    """What a leaf of the rules holds that may need a definition of its own."""
    if isinstance(leaf, Controlled):
        return [leaf.body, *(value for _, value in leaf.attributes if not isinstance(value, str))]
    return [leaf.body] if isinstance(leaf, Terminal) and not isinstance(leaf.body, Text) else []


def _runs(node: Concat) -> list[Node | str]:
    """Its parts, with each run of plain letters spelled as one string."""
    parts: list[Node | str] = []
    for is_plain, run in itertools.groupby(node.parts, lambda part: bool(_letters(part))):
        if is_plain:
            parts.append(json.dumps("".join(map(_letters, run))))
        else:
            parts.extend(run)
    return parts


def _letters(node: Node) -> str:
    """The one text that a part of a terminal stands for, if there is just one."""
    if isinstance(node, Chars) and len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
        return chr(node.ranges[0][0])
    return node.text if isinstance(node, Text) else ""


@functools.lru_cache(maxsize=1024)
def _class(ranges: Ranges) -> str:
    def member(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"

    others = invert([*ranges, SURROGATES])
    if not ranges or not others:
        return "/(?s:.)/" if ranges else r"/[^\s\S]/"
    opener, listed = ("[^", others) if len(others) < len(ranges) else ("[", ranges)
    spans = (member(low) if low == high else f"{member(low)}-{member(high)}" for low, high in listed)
    return f"/{opener}{''.join(spans)}]/"


def _between_slashes(pattern: str) -> str:
    """Line breaks stay as they are: in a verbose pattern they end comments, and match nothing."""
    escapes = {"/": r"\/", "\\\n": r"\n"}
    return "/" + re.sub(r"/|\\.", lambda found: escapes.get(found[0], found[0]), pattern, flags=re.DOTALL) + "/"
