"""The text around the members of an object."""

import json
from collections.abc import Sequence

from hf_ext.grammar.places import OTHER_KEY
from hf_ext.grammar.schema.builder import Builder, Option, either
from hf_ext.grammar.schema.shapes import Claims, Shape
from hf_ext.grammar.style import spellings
from hf_ext.grammar.tree import Controlled, Terminal


class ObjectSyntax:
    """Braces, commas and colons. A subclass can write the same objects as XML elements or keyword arguments."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.open: Option = [builder.marks["{"]]
        self.comma: Option = [builder.marks[","]]
        self.close: Option = [builder.marks["}"]]

    def member(self, key: str, value: Claims) -> Option:
        return [either(spellings(key, self.builder.style.keys)), self.builder.marks[":"], self.builder.value(value)]

    def keys(self, shapes: Sequence[Shape]) -> Terminal | None:
        """A terminal for the undeclared keys of these shapes, if any can be written."""
        return self.builder.strings(shapes, self.builder.style.keys)

    def other_member(self, keys: Terminal, value: Claims) -> Option:
        """A member whose key matches the terminal `keys`."""
        captured = Controlled(keys.body, (("capture", json.dumps(OTHER_KEY)),))
        return [captured, self.builder.marks[":"], self.builder.value(value)]
