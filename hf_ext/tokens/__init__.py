"""The bytes of each token, and which tokens end a sequence."""

from hf_ext.tokens.eos import as_ids, find_eos_token_ids, model_eos_ids
from hf_ext.tokens.vocabulary import Vocabulary, vocabulary_of

__all__ = ["Vocabulary", "as_ids", "find_eos_token_ids", "model_eos_ids", "vocabulary_of"]
