"""What jax_internals.py leans on is still there, and nothing is wrong where it is not."""

import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import EArray
from jax.experimental.layout import Format, Layout
from jax.extend.core import Primitive
from jax.interpreters import mlir
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from jax_fp8._src.core import jax_internals
from tests.support import calls, normal, random_fp8

X, W = normal(0, (4, 8)), random_fp8(1, (8, 8), (None, 1))


def test_an_arrays_matmul_defers_to_ours():
    assert calls(lambda x, w: x @ w, X, W) == 1


def test_a_matmul_that_is_not_recognised_is_still_right(monkeypatch):
    expected = fp8.dot(X, W)
    monkeypatch.setattr(jax_internals, "is_called_by_matmul", lambda: False)
    with pytest.warns(UserWarning, match="widening a whole Fp8Array"):
        assert_allclose(jax.jit(lambda x, w: x @ w)(X, W), expected, rtol=1e-5, atol=1e-5)


def test_name_stacks_mark_the_backward_pass():
    loss = jax.named_call(lambda w: jnp.sin(X @ w).sum(), name="layer")
    equations = jax.make_jaxpr(jax.grad(loss))(X.T).eqns
    names = [str(x.source_info.name_stack) for x in equations if x.primitive.name == "dot_general"]
    assert list(map(jax_internals.is_transposed, names)) == [False, True]
    assert set(map(jax_internals.without_transformations, names)) == {"layer"}


def test_a_lowering_sees_its_programs_layouts():
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)

    def lower(context, x):
        seen.extend(jax_internals.layouts_of_bytes(context.module_context))
        return [x]

    mlir.register_lowering(probe, lower)
    plain = jnp.zeros((2, 3, 4), "uint8")
    packed = jax.device_put(plain, Format(Layout(major_to_minor=(0, 2, 1)), plain.sharding))
    jax.jit(lambda x, y: probe.bind(x) + y).lower(plain, packed)
    assert [each for each in seen if each[1] != (0, 1, 2)] == [((2, 3, 4), (0, 2, 1))]


def test_residuals_are_of_our_own_class_and_jaxs_is_untouched():
    _, pull_back = jax.vjp(lambda w: fp8.dot(normal(0, (64, 64)), w), normal(1, (64, 64)))
    held = [leaf for leaf in jax.tree.leaves(pull_back) if isinstance(leaf, EArray)]
    assert held and all(type(x) is not EArray and x.nbytes == x.size for x in held)
    assert "__getitem__" not in vars(EArray)


def test_jaxs_class_stands_in_if_its_registries_move(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.interpreters", None)
    assert jax_internals.array_class(lambda array, index: array) is EArray
