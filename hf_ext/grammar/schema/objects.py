"""Grammar rules for the objects of a shape."""

import dataclasses
import math

from hf_ext.grammar.schema.any_order import in_any_order
from hf_ext.grammar.schema.builder import Option
from hf_ext.grammar.schema.cases import TooManyCases
from hf_ext.grammar.schema.declared_order import in_declared_order
from hf_ext.grammar.schema.members import MemberBuilder
from hf_ext.grammar.schema.object_syntax import ObjectSyntax
from hf_ext.grammar.schema.shapes import Object, Unenforced


def object_options(shape: Object, syntax: ObjectSyntax) -> list[Option]:
    try:
        return _exactly(shape, syntax)
    except TooManyCases as error:
        if shape.some or shape.size_where:
            places = [members.where for members in shape.some] + [shape.size_where]
            simpler = dataclasses.replace(shape, some=(), least=0, most=math.inf, size_where="")
        elif shape.implies:
            places, simpler = [shape.implies_where], dataclasses.replace(shape, implies=())
        elif shape.every:
            places, simpler = [members.where for members in shape.every], dataclasses.replace(shape, every=())
        else:
            raise
        syntax.builder.unenforced += [Unenforced(where, error.reason) for where in places if where]
        return object_options(simpler, syntax)


def _exactly(shape: Object, syntax: ObjectSyntax) -> list[Option]:
    members, any_order = MemberBuilder(shape, syntax), syntax.builder.style.any_order
    if scarce := members.scarce_keys():
        # Once they have names, the grammar knows which are left. They have no declared order to keep.
        shape = dataclasses.replace(shape, named=(*shape.named, *((key, ()) for key in scarce)))
        members, any_order = MemberBuilder(shape, syntax), any_order or not shape.orders[0]
    has_one_order = len(members.values) + bool(members.cells) <= 1
    return in_any_order(members) if any_order and not has_one_order else in_declared_order(members)
