"""The model-free detector against vLLM's numbers, and its p-values against independent calculations."""

import json
import math

import numpy as np
import pytest
from scipy import integrate, optimize, special
from support import DATA

from hf_ext import GumbelWatermark
from hf_ext.watermark.keys import derive_key
from hf_ext.watermark.null_law import log_gamma_tail, log_p_value

VECTORS = json.loads((DATA / "vllm_vectors.json").read_text())


def poisson_log_tail(n, x):
    """ln Q(n, x) for whole n: the chance of fewer than n events at rate x."""
    if x <= 0:
        return 0.0
    centre, reach = min(n, x), 12 * math.sqrt(n) + 50  # further terms vanish
    events = np.arange(max(0, int(centre - reach)), min(n, int(centre + reach)))
    return np.logaddexp.reduce(events * math.log(x) - x - special.gammaln(events + 1))


def integrated_log_tail(score, n, alpha):
    """ln P((1 - alpha) G1 + alpha G2 >= score), by integrating over the variable of smaller weight."""
    low, high = sorted((alpha, 1 - alpha))

    def log_integrand(g):
        return special.xlogy(n - 1, g) - g - math.lgamma(n) + poisson_log_tail(n, (score - low * g) / high)

    end = 4 * max(score, n) + 100
    peak = optimize.minimize_scalar(lambda g: -log_integrand(g), bounds=(0, end), method="bounded").x
    top, reach = log_integrand(peak), 40 * math.sqrt(peak + 1) + 200
    left, right = max(0, peak - reach), peak + reach
    points = [point for point in (peak, score / low) if left < point < right]
    area, _ = integrate.quad(lambda g: math.exp(log_integrand(g) - top), left, right, points=points, epsabs=0)
    return top + math.log(area)


@pytest.mark.parametrize("case", VECTORS["derived_keys"])
def test_derived_keys(case):
    assert derive_key(case["key"], "key_a") == case["key_a"]
    assert derive_key(case["key"], "key_b") == case["key_b"]


@pytest.mark.parametrize("case", VECTORS["detections"])
def test_detections(case):
    mark = GumbelWatermark(case["key"], case["algorithm"], alpha=case["alpha"], context_width=case["context_width"])
    found = mark.detect(case["token_ids"])
    assert found.num_scored_tokens == case["num_scored_tokens"]
    assert found.score == pytest.approx(case["score"], rel=1e-12, abs=0)
    if case["algorithm"] == "gumbel" or case["alpha"] in (0, 0.5, 1):
        assert found.p_value == pytest.approx(case["p_value"], rel=1e-8, abs=0)
    else:
        expected = math.exp(integrated_log_tail(case["score"], case["num_scored_tokens"], case["alpha"]))
        assert found.p_value == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("alpha", [1e-9, 1e-3, 0.1, 0.4999, 0.5, 0.999999])
@pytest.mark.parametrize("n", [1, 2, 30, 20_000])
def test_dual_key_p_values_match_integration(n, alpha):
    for deviations in (-0.9, 0, 4, 60):
        score = n + deviations * math.sqrt(n)
        # An absolute error in the logarithm is a relative error in the p-value.
        expected = pytest.approx(integrated_log_tail(score, n, alpha), abs=1e-6)
        assert log_p_value(score, n, [1 - alpha, alpha]) == expected


@pytest.mark.parametrize(("n", "x"), [(1, 5000), (3, 640), (3, 680), (500, 9000), (10**6, 1.03e6), (10**6, 1.04e6)])
def test_gamma_tail_does_not_underflow(n, x):
    assert log_gamma_tail(n, x)[0] == pytest.approx(poisson_log_tail(n, x), abs=1e-6)
