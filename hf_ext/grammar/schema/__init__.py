"""Compile JSON schemas and Python types for llguidance, and validate what comes out.

`subschemas` reads a schema, `logic` reduces it to unions of `shapes`, and `translate` makes rules of those. Unlike
llguidance's own schema compiler, they can intersect and negate patterns, and count keys and items.
"""

from hf_ext.grammar.schema.compiled import CompiledSchema, compile_schema

__all__ = ["CompiledSchema", "compile_schema"]
