"""Errors and warnings that name an option as their reader knows it: as a keyword in Python, or as a flag.

Give a `Wording` to an exception or to `warnings.warn` in place of a string. Only its `Term`s differ between readers,
so whatever else it says, such as a user's own text, is never altered.
"""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Term:
    """One thing in the words of Python's callers, of the command's users, and of a server's clients if they differ."""

    python: str
    command: str
    server: str | None = None


class Wording(str):
    """A string in Python's words, which keeps its parts. An exception among them stands for its own message."""

    terms: tuple[Term, ...]

    def __new__(cls, *parts: str | Term | Exception) -> Self:
        terms = tuple(term for part in parts for term in _terms(part))
        wording = super().__new__(cls, "".join(term.python for term in terms))
        wording.terms = terms
        return wording


def option(name: str) -> Term:
    """A keyword that the command has as a flag of the same name."""
    return Term(name, "--" + name.replace("_", "-"))


def prompt_at(position: int) -> Term:
    """To begin a sentence. Only in Python does a position tell the reader which prompt is meant."""
    return Term(f"Prompt {position}", "The prompt", "The prompt")


def about_prompt(position: int, *parts: str | Term | Exception) -> Wording:
    return Wording(Term(f"Prompt {position}: ", "", ""), *parts)


def for_command(problem: str | Exception) -> str:
    return "".join(term.command for term in _terms(problem))


def for_server(problem: str | Exception) -> str:
    return "".join(term.python if term.server is None else term.server for term in _terms(problem))


def _terms(part: str | Term | Exception) -> tuple[Term, ...]:
    if isinstance(part, Term):
        return (part,)
    if isinstance(part, Wording):
        return part.terms
    if isinstance(part, Exception) and len(part.args) == 1 and isinstance(part.args[0], Wording):
        return part.args[0].terms
    return (Term(str(part), str(part)),)
