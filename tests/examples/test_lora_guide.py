"""The LoRA guide's recipe, run as the page has it."""

import contextlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from tests.support import calls, launches
from tests.support.manual import ROOT, python_blocks


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    names = {}
    with contextlib.chdir(tmp_path_factory.mktemp("lora")), launches() as seen:
        exec("\n".join(python_blocks(ROOT / "docs/guides/lora.md")), names)
    assert seen
    return SimpleNamespace(**names)


def differ(a, b):
    return any((x != y).any() for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))


def test_the_base_is_in_fp8_and_its_matmuls_are_on_the_kernels(guide):
    assert all(isinstance(layer["w"], fp8.Fp8Array) for layer in guide.tuned.values())
    # The first layer's input needs no gradient.
    assert calls(guide.train_step, guide.start, guide.base, guide.batch(0)) == 3


def test_the_optimizer_holds_nothing_of_the_base(guide):
    assert max(x.size for x in jax.tree.leaves(guide.state)) == 8 * 1024


def test_the_adapters_and_their_average_move_on_every_fourth_step(guide):
    third, fourth = (guide.train(guide.start, guide.base, range(n)) for n in (3, 4))
    for part in "adapters", "average":
        assert not differ(third[part], guide.start[part]) and differ(fourth[part], third[part])
    adapter, average = (fourth[part]["up"]["lora_b"] for part in ("adapters", "average"))
    np.testing.assert_allclose(average, 0.1 * adapter, rtol=1e-6)


def test_a_large_gradient_is_clipped(guide):
    state = guide.start
    for number in range(4):
        state = guide.train_step(state, guide.base, 100 * guide.batch(number))
    first_moments = jax.tree.leaves(guide.optax.tree.get(state["optimizer"], "mu"))
    assert guide.optax.tree.norm(first_moments) == pytest.approx(0.1, rel=1e-4)


def test_a_run_that_resumes_within_an_accumulation_has_the_same_bits(guide):
    unbroken = guide.train(guide.start, guide.base, range(40))
    jax.tree.map(assert_array_equal, guide.resumed, unbroken)
    jax.tree.map(assert_array_equal, guide.restored["base"], guide.base)
