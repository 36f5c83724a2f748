"""What only a backtracking engine can match. A schema with such a pattern can still be validated."""

from dataclasses import dataclass

from hf_ext.grammar.tree import Node


class Unenforceable(ValueError):
    """The pattern is valid, but has the construct that the message names."""


@dataclass(frozen=True, eq=False)
class Construct(Node):
    """A group that Python writes as `opener`, its options, and a closing parenthesis. No grammar holds one."""

    opener: str
    options: tuple[Node, ...] = ()


def capture(label: int | str, body: Node) -> Construct:
    return Construct(f"(?P<group_{label}>", (body,))


def back_reference(label: int | str) -> Construct:
    return Construct(f"(?P=group_{label}")


def conditional(label: int, matched: Node, otherwise: Node) -> Construct:
    return Construct(f"(?(group_{label})", (matched, otherwise))
