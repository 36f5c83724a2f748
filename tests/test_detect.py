"""Detection without a model."""

import pytest

from hf_ext import GumbelWatermark

ALGORITHMS = ["gumbel", "dual_key_gumbel"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_p_value(tokenizer, side):
    text = "The ferry leaves at nine, weather permitting."
    padded = tokenizer(text, padding="max_length", max_length=200, padding_side=side, return_tensors="pt").input_ids
    assert padded.shape == (1, 200)
    for key in range(40):
        mark = GumbelWatermark(key)
        assert mark.detect(padded[0], tokenizer).p_value == mark.detect(text, tokenizer).p_value


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_empty_text_and_two_tokens_are_no_evidence(tokenizer, algorithm):
    mark = GumbelWatermark(42, algorithm)
    for empty in (mark.detect("", tokenizer), mark.detect([])):
        assert (empty.score, empty.p_value, empty.log10_p_value, empty.num_scored_tokens) == (0, 1, 0, 0)
        assert empty.too_short and not empty.is_watermarked
    two = mark.detect("Hello there", tokenizer)
    assert two.num_scored_tokens == 2
    assert two.too_short and not two.is_watermarked
