"""The members that the objects of one shape can have."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from hf_ext.grammar.places import ObjectRecord
from hf_ext.grammar.schema.builder import Option
from hf_ext.grammar.schema.cases import limit_cases
from hf_ext.grammar.schema.counting import few_strings, takes_any_string
from hf_ext.grammar.schema.object_syntax import ObjectSyntax
from hf_ext.grammar.schema.shapes import (
    NO_VALUE,
    Claims,
    Members,
    Object,
    OtherKeys,
    Shape,
    String,
    both,
    claims_of,
    joined,
    meet,
)
from hf_ext.grammar.schema.subschemas import Subschema
from hf_ext.grammar.tree import Terminal

_ANY_KEY = claims_of(Subschema("#", {"type": ["string"]}))
_FEW_KEYS = 64

Cell = tuple[Claims, Claims]  # some of the keys that the shape does not name, and their values


class MemberBuilder:
    """Builds members, and records for the tracker what stands under each key.

    Attributes:
        values: The values of each key that the shape names, in the declared order.
        cells: The other keys, split by which of `shape.every` apply to them.
        least, most: The bounds on the number of members, where they rule anything out.
    """

    def __init__(self, shape: Object, syntax: ObjectSyntax) -> None:
        self.shape, self.syntax, self._builder = shape, syntax, syntax.builder
        keys = joined(joined(shape.orders[0], shape.required), tuple(key for key, _ in shape.named))
        self._builder.steps.spend(len(keys) * (1 + len(shape.every)))
        self.values = {key: shape.member(key) for key in keys}
        self._terminals: dict[Claims, Terminal | None] = {}
        self._bans_keys = False  # whether `split` has left some keys out, for want of a value
        self.cells = self._cells()
        self.least = shape.least if shape.least > len(shape.required) else 0
        self.most = math.inf if not self.cells and shape.most >= len(keys) else shape.most
        self.record = ObjectRecord({key: set() for key in keys}, takes_any_key=not shape.some and self._takes_any_key())

    def named(self, key: str, witnessing: Iterable[Members] = ()) -> list[Option]:
        """The member with this key, if it can exist. Its value is also what each of `witnessing` asks for."""
        claims = self.values[key]
        for members in witnessing:
            claims = both(claims, members.value)
        if claims == NO_VALUE:
            return []
        self.record.named[key].add(self._builder.value(claims))
        return [self.syntax.member(key, claims)]

    def others(self, witnessing: Sequence[Members] = (), cells: Iterable[Cell] | None = None) -> list[Option]:
        """The members with any other key that are examples of each of `witnessing`."""
        options = []
        for keys, claims in _narrowed(self.cells if cells is None else cells, witnessing):
            if claims != NO_VALUE and (terminal := self._terminal(keys)):
                self.record.others.add(self._builder.value(claims))
                options.append(self.syntax.other_member(terminal, claims))
        return options

    def split(self, cells: Iterable[Cell], members: Members) -> tuple[list[Cell], list[Cell]]:
        """The parts of `cells` whose keys are among those of `members`, and the other parts."""
        schema, fits = members.keys
        inside = [(both(keys, claims_of(schema, fits)), both(claims, members.value)) for keys, claims in cells]
        outside = [(both(keys, claims_of(schema, not fits)), claims) for keys, claims in cells]
        self._bans_keys |= any(claims == NO_VALUE for _, claims in inside)
        inside, outside = (
            [(keys, claims) for keys, claims in part if claims != NO_VALUE and self._terminal(keys)]
            for part in (inside, outside)
        )
        limit_cases(16 * (len(inside) + len(outside)))
        return inside, outside

    def scarce_keys(self) -> list[str]:
        """Other keys that an object may depend on, and of which there are so few that it could use them up."""
        some, found = self.shape.some, dict[str, None]()
        subsets = witness_sets([members for members in some if members.value or self.most < math.inf])
        for witnessing in (subset for subset in subsets if subset or self.least):
            for keys, _ in _narrowed(self.cells, witnessing):
                for shape in self._key_shapes(keys):
                    found |= dict.fromkeys(few_strings(shape, _FEW_KEYS if witnessing else self.least) or ())
        return list(found)

    def _cells(self) -> list[Cell]:
        for (schema, fits), value, _ in self.shape.every:
            if value == NO_VALUE and fits and isinstance(schema, OtherKeys) and not schema.patterns:
                return []  # the usual closed object
        cells: list[Cell] = [(_ANY_KEY, ())] if self._terminal(_ANY_KEY) else []
        for members in self.shape.every:
            cells = [*itertools.chain(*self.split(cells, members))]
        return cells

    def _takes_any_key(self) -> bool:
        """Whether every text begins some other key. Patterns that only give keys their values leave that so."""
        if len(self.cells) == 1:
            return any(map(takes_any_string, self._key_shapes(self.cells[0][0])))
        return bool(self.cells) and not self._bans_keys

    def _key_shapes(self, keys: Claims) -> list[Shape]:
        unnamed = String(excluded=frozenset(self.values))
        return [left for shape in self._builder.logic.union(keys).get("string", ()) if (left := meet(shape, unnamed))]

    def _terminal(self, keys: Claims) -> Terminal | None:
        """A terminal for the keys that fit `keys` and have no rule of their own, if there are any."""
        if keys not in self._terminals:
            self._terminals[keys] = self.syntax.keys(self._key_shapes(keys))
        return self._terminals[keys]


def witness_sets(some: Sequence[Members]) -> Iterator[tuple[Members, ...]]:
    """Every choice of the entries of `some` that one member could be the example of."""
    limit_cases(4 ** len(some))
    return (chosen for size in range(len(some) + 1) for chosen in itertools.combinations(some, size))


def _narrowed(cells: Iterable[Cell], witnessing: Sequence[Members]) -> Iterator[Cell]:
    for keys, claims in cells:
        for members in witnessing:
            keys, claims = both(keys, claims_of(*members.keys)), both(claims, members.value)
        yield keys, claims
