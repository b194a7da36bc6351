"""Whatever `where` selects, later tokens of a random causal model leave earlier outputs alone."""

import os

import jax
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import bits, launches, normal
from tests.support.causal_models import INPUTS, D, T, random_model
from tests.support.recipes import KEEP_TOKENS_APART

SEEDS = int(os.environ.get("JAX_FP8_TEST_SEEDS", "40"))
FIRST_CHANGED = 30
X = normal(0, (T, D))


def with_another_end(x):
    return np.concatenate([x[:FIRST_CHANGED], 7 * x[FIRST_CHANGED:]])


OTHER_INPUTS = INPUTS | {name: with_another_end(INPUTS[name]) for name in ("keys", "values")}


def leaks(model, params):
    run = jax.jit(model)
    before, after = run(params, X, INPUTS), run(params, with_another_end(X), OTHER_INPUTS)
    assert np.isfinite(before).all() and (before != after).any()
    return (bits(before) != bits(after))[:FIRST_CHANGED].any()


def cases():
    for seed in range(SEEDS):
        for i, recipe in enumerate(KEEP_TOKENS_APART):
            is_fast = seed < 16 and i == seed % len(KEEP_TOKENS_APART)
            yield pytest.param(seed, recipe, marks=() if is_fast else pytest.mark.slow)


@pytest.mark.parametrize(("seed", "recipe"), list(cases()))
def test_no_leak(seed, recipe):
    model, params = random_model(seed)
    cast = fp8.autocast(model, recipe, where=lambda _: True)

    def differentiated(params, x, inputs):
        return jax.vjp(lambda params: cast(params, x, inputs), params)[0]

    with launches() as seen:
        assert not leaks(differentiated if seed % 3 == 0 else cast, params)
    assert seen


def test_the_same_models_do_leak_if_they_may():
    found = [
        leaks(fp8.autocast(model, where=lambda _: True, mix_tokens=True), params)
        for model, params in map(random_model, range(6))
    ]
    assert sum(found) >= 4
