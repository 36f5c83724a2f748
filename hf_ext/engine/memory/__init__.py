"""What the engine remembers: a tree of token runs, over one pool of keys and values."""
