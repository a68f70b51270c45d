"""The compiled link functions."""

import numpy as np
from numpy.testing import assert_allclose
from rdpd._kernels.simd.links import Link, apply_link
from scipy import special, stats


def test_probit_link_is_accurate_in_extreme_tails():
    x = np.sinh(np.linspace(-8, 8, 1001))
    log_odds, derivatives = apply_link(Link.PROBIT, x)
    assert_allclose(log_odds, special.log_ndtr(x) - special.log_ndtr(-x), rtol=1e-14, atol=1e-14)
    assert_allclose(derivatives, np.exp(stats.norm.logpdf(x) - special.log_ndtr(x) - special.log_ndtr(-x)), rtol=1e-9)
