"""Random chains of scales, shape changes, a dot and an epilogue, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import F32, f64, lowered
from tests.support.chains import Chain


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_random_chain(seed):
    function = jax.jit(fp8.rewrite(lambda: Chain(seed, jnp, F32).run(), strict=True))
    (exact, curved), expected = function(), Chain(seed, np, np.float64).run()
    np.testing.assert_array_equal(f64(exact), expected[0])
    np.testing.assert_allclose(f64(curved), expected[1], rtol=2**-21)
    assert lowered(function).count("@jax_fp8_gemm") == 1
