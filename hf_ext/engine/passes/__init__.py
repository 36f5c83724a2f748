"""One forward pass over the tokens of many sequences, and the trial that says whether a model allows it."""
