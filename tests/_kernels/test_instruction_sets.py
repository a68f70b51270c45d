"""Selection of the SIMD build, and agreement between the builds."""

import os
import pickle
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose
from simulators import simulate_example

from rdpd._kernels.simd import AVAILABLE

SCRIPT = """
import pickle, sys
import numpy as np, rdpd
from simulators import CASES, simulate_example
models = [simulate_example(*case, 300, np.random.default_rng(0)).build_model() for case in CASES]
posteriors = [model.sample(draws=200, rng=0, method="laplace") for model in models]
posteriors.append(simulate_example("norm", 4, 3000, np.random.default_rng(0)).build_model().sample(rng=0))
means = [posterior.mean() for posterior in posteriors]
unpickled_posterior = pickle.load(sys.stdin.buffer)
pickle.dump((rdpd.INSTRUCTION_SET, means, unpickled_posterior.predict()), sys.stdout.buffer)
"""


def test_instruction_sets_agree_and_load_pickled_posterior(rng):
    posterior = simulate_example("poisson", 2, 50, rng).build_model().sample(rng=0)
    results = []
    for name in AVAILABLE:
        environment = os.environ | {"RDPD_SIMD": name}
        output = subprocess.check_output(
            [sys.executable, "-Pc", SCRIPT], input=pickle.dumps(posterior), env=environment
        )
        instruction_set, means, predictions = pickle.loads(output)
        assert instruction_set == name
        assert_allclose(predictions, posterior.predict(), rtol=1e-12)
        results.append(np.concatenate(means))
        assert_allclose(results[-1], results[0], rtol=1e-4, atol=1e-5)


def test_unknown_instruction_set_fails_import():
    process = subprocess.run(
        [sys.executable, "-Pc", "import rdpd"], env=os.environ | {"RDPD_SIMD": "x"}, capture_output=True
    )
    assert b"can run only" in process.stderr
