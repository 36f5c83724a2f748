"""Read regular expressions into the `tree`: ECMA-262's for JSON Schema, Rust's for llguidance, and Python's."""
