"""`hf-ext detect`."""

import sys

from hf_ext.cli import options


def detect(
    key_file: options.KeyFile = None,
    tokenizer: str = options.DEFAULT_MODEL,
    algorithm: options.Algorithm = None,
    alpha: options.Alpha = None,
    context_width: options.ContextWidth = None,
) -> None:
    """Test standard input for the watermark."""
    mark = options.load_watermark(key_file, algorithm, alpha, context_width)
    if mark is None:
        raise ValueError("Detection needs --key-file.")
    print(mark.detect(sys.stdin.read(), options.load_tokenizer(tokenizer)))
