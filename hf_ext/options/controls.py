"""The controls that shape one output's text."""

import copy
import functools
import warnings
from dataclasses import dataclass
from typing import Self

from hf_ext.checks import check_count
from hf_ext.grammar.grammar import Grammar, compiled_of, needs_source, quoting, schema_of
from hf_ext.grammar.schema.quoting import check_source
from hf_ext.grammar.state import Constraint, constraint_for
from hf_ext.options.stops import Stops
from hf_ext.reasoning.choice import ReasoningChoice
from hf_ext.tokens import Scanner, Vocabulary
from hf_ext.tools.dialect import Dialect, dialect_after
from hf_ext.tools.grammars import tool_grammar
from hf_ext.tools.toolbox import Toolbox
from hf_ext.wording import Term, Wording, option


@dataclass(frozen=True)
class Budget:
    """How many reasoning tokens to allow, and the text to force before the closing marker."""

    tokens: int
    lead_in: str = ""

    def __post_init__(self) -> None:
        check_count("The thinking budget", self.tokens)
        if not isinstance(self.lead_in, str):
            raise TypeError(f"lead_in must be a string, got {type(self.lead_in).__name__}.")

    def check_room(self, limit: int) -> None:
        if limit <= self.tokens:
            problem = (
                f"The thinking budget of {self.tokens} tokens leaves no room for an answer within the length limit of "
                f"{limit}. "
            )
            warnings.warn(Wording(problem, "Raise ", option("max_new_tokens"), ", or lower the budget."), stacklevel=2)


@dataclass(frozen=True, eq=False)
class Controls:
    vocabulary: Vocabulary
    reasoning: ReasoningChoice
    grammar: Grammar | None = None
    toolbox: Toolbox | None = None
    close_at_limit: bool = False
    budget: Budget | None = None
    stops: Stops = ()
    quoted: str | None = None  # the prompt's own text, where quotes are spans of that
    tools_unknown: bool = False  # a plug-in that takes no tools cannot tell whether the model has some

    def __post_init__(self) -> None:
        if self.budget is not None and not self.reasoning:
            problem = "A thinking budget needs a reasoning format, and none is known for this tokenizer. "
            advice = Term(
                'Pass reasoning= a preset such as "think", or a ReasoningFormat.',
                "Pass --reasoning with a preset, such as think.",
            )
            raise ValueError(Wording(problem, advice))
        if self.budget is not None:
            lead_in = self.budget.lead_in.encode()
            if self.vocabulary.join(self.vocabulary.encode(lead_in, self.vocabulary.special)) != lead_in:
                raise ValueError(f"This tokenizer cannot spell the lead-in {self.budget.lead_in!r:.80}. Reword it.")
        if self.toolbox is not None:
            reasoning = self.reasoning.with_tools(self.toolbox.may_call, self.toolbox.markers)
        else:
            reasoning = self.reasoning.with_tools(None if self.tools_unknown else False)
        if self.budget is not None and self.grammar is None:  # after raw text, a grammar leaves no way to reason
            reasoning = reasoning.on_raw_text()
        object.__setattr__(self, "reasoning", reasoning)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def _tools_quote(self) -> bool:
        return self.toolbox is not None and any(tool.schema.quotes for tool in self.toolbox.choice.tools.values())

    @property
    def has_quotes(self) -> bool:
        return self._tools_quote or bool(self.grammar and (schema := schema_of(self.grammar)) and schema.quotes)

    @property
    def needs_source(self) -> bool:
        return self.quoted is None and (self._tools_quote or needs_source(self.grammar))

    def quoting(self, source: str, dialect: Dialect | None) -> Self:
        """These controls for one prompt, whose text is `source`. Raises if a quote that is needed cannot be had."""
        clone = copy.copy(self)
        grammar = quoting(self.grammar, source) if self.grammar and needs_source(self.grammar) else self.grammar
        vars(clone).update(grammar=grammar, quoted=check_source(source), stop_scanner=self.stop_scanner)
        if self.toolbox is not None and dialect is not None and self._tools_quote:
            tool_grammar(dialect, self.toolbox.choice, None, source)
        return clone

    @functools.cached_property
    def stop_scanner(self) -> Scanner:
        return Scanner(self.stops)

    @functools.cached_property
    def _constraints(self) -> dict[Dialect | None, Constraint | None]:
        return {}

    def constraint(self, dialect: Dialect | None) -> Constraint | None:
        """The compiled grammar of the answer and of tool calls in this dialect, if either is enforced."""
        if self.quoted is not None:  # kept for each prompt of a large call, these would fill the memory
            return self._compile(dialect)
        if dialect not in self._constraints:
            self._constraints[dialect] = self._compile(dialect)
        return self._constraints[dialect]

    def _compile(self, dialect: Dialect | None) -> Constraint | None:
        if self.toolbox is not None and dialect is not None:
            grammar = tool_grammar(dialect, self.toolbox.choice, self.grammar, self.quoted)
            vocabulary = self.vocabulary.with_markers(dialect.texts)
            return constraint_for(vocabulary, grammar, whole_output=dialect.channels is not None)
        return None if self.grammar is None else constraint_for(self.vocabulary, compiled_of(self.grammar))

    def dialect(self, prompt: bytes) -> Dialect | None:
        """How tool calls are written after this prompt, if there are tools and that is known."""
        format_ = None if self.toolbox is None else self.toolbox.format(prompt)
        return None if format_ is None else dialect_after(format_, self.reasoning.begin(prompt), prompt)
