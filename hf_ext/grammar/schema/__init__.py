"""Compile JSON schemas and Python types for llguidance, and validate what comes out.

`rules` reads a schema, `logic` reduces it to unions of `shapes`, and `translate` writes those as Lark. Lark, unlike
llguidance's own schema compiler, can intersect and negate patterns, and count keys and items.
"""

from hf_ext.grammar.schema.compiled import CompiledSchema, compile_schema

__all__ = ["CompiledSchema", "compile_schema"]
