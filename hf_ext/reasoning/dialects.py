TOOL_MARKERS = frozenset({"<tool_call>"})
