"""vLLM's score, for ids whose text is not known: the sum of -ln(1 - u) over the tokens' keyed uniforms."""

import numpy as np

from hf_ext.watermark.judge import without_rivals
from hf_ext.watermark.key_groups import KeyGroup
from hf_ext.watermark.null_law import log_p_value
from hf_ext.watermark.race import replay
from hf_ext.watermark.reading import Reading, chunks

_USUAL_NATS = 0.1  # how far a token of ordinary marked prose lowers ln p


class Standard:
    """Scores one text under any keys, as `Race` does."""

    neutral = 1.0

    def __init__(self, reading: Reading) -> None:
        self._reading, self.positions = reading, reading.positions
        self._candidates = without_rivals(reading.ids, reading.positions)

    def scores(self, group: KeyGroup) -> np.ndarray:
        total = np.zeros((len(group.keys), len(self.positions)))
        for keys, weight in zip(group.keys.T, group.weights, strict=True):
            for part in chunks(len(self.positions)):
                total[:, part] -= weight * np.log1p(-replay(self._reading, self._candidates, keys, part)[0])
        return total

    def log_p_value(self, group: KeyGroup, score: float) -> float:
        return log_p_value(score, len(self.positions), group.weights)

    def expected_nats(self) -> float:
        return _USUAL_NATS * len(self.positions)
