"""Grammars, and the logits processor that enforces them and tool calls."""
