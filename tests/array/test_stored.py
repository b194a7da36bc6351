"""What earlier releases stored: a square weight, a stack, a partial block and a cache."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import BF16, dequantized, random_fp8, run_on_kernels
from tests.support import stored_model as model
from tests.support.optional import import_or_skip

STORED, RECIPE = Path(__file__).parent / "stored", model.recipe(fp8)
ABSTRACT = jax.eval_shape(model.weights)


def todays_params(**options):
    return fp8.quantize_params(model.forward, model.weights(), model.X, **options)


@pytest.fixture(scope="module")
def today():
    params = todays_params(recipe=RECIPE, where=lambda _: True)
    return {
        "params": params,
        "cache": fp8.quantize_cache(model.cache(), None, dtype=jnp.float8_e4m3fn),
    }


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_array_equal(a, b, strict=True)


def restore(name, target=None):
    with import_or_skip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        return checkpointer.restore(STORED / name, target)


def with_cache(tree, x):
    return model.forward(tree["params"], x)


def test_safetensors(today):
    assert_same(fp8.load(STORED / "0.2.safetensors"), today)


def test_safetensors_are_split_along_the_logical_axes(today):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    loaded = fp8.load(STORED / "0.2.safetensors", shardings={"params/partial": rows, "*": whole})
    assert_same(loaded, today)
    assert loaded["params"]["partial"].sharding.is_equivalent_to(rows, 2)


@pytest.mark.parametrize("name", ["0.2.pickle", "0.2-on-host.pickle"])
def test_pickles(today, name):
    assert_same(pickle.loads((STORED / name).read_bytes()), today)


def test_pickles_keep_naming_one_module(today):
    assert b"jax_fp8.array" in pickle.dumps(today) and b"jax_fp8._src" not in pickle.dumps(today)


def test_flax_bytes(today):
    serialization = import_or_skip("flax.serialization")
    assert_same(serialization.from_bytes(today, (STORED / "0.2.msgpack").read_bytes()), today)


def test_an_export_with_the_weights_inside_still_runs(today):
    exported = jax.export.deserialize(bytearray((STORED / "0.2-closed.export").read_bytes()))
    expected = model.forward(dequantized(jax.tree.map(jnp.asarray, today["params"])), model.X)
    assert_allclose(run_on_kernels(exported.call, model.X), expected, rtol=1e-4, atol=1e-5)


def test_an_export_that_takes_the_weights_says_to_export_again():
    with pytest.raises(ValueError, match="export it again"):
        jax.export.deserialize(bytearray((STORED / "0.2-arguments.export").read_bytes()))


def test_an_old_orbax_tree_is_never_read_as_a_new_one(today):
    with pytest.raises(ValueError, match="codes_e4m3fn"):
        restore("orbax-0.2", today)
    target, state = (tree["params"]["square"] for tree in (today, restore("orbax-0.2")))
    with pytest.raises(ValueError, match="jax_fp8.upgrade"):
        import_or_skip("flax.serialization").from_state_dict(target, state)


def test_upgrading_weights_and_a_cache(today):
    like = {
        "params": ABSTRACT,
        "cache": fp8.quantize_cache(jax.eval_shape(model.cache), None, dtype=jnp.float8_e4m3fn),
    }
    assert_same(fp8.upgrade(restore("orbax-0.2"), with_cache, like, model.X, recipe=RECIPE), today)


def test_upgrading_the_first_releases_tree(today):
    restored, like = restore("orbax-0.1"), {"params": model.weights()}
    upgraded = fp8.upgrade(restored, with_cache, like, model.X, recipe=RECIPE)
    assert_same(upgraded["params"], today["params"])


def test_upgrading_a_tree_that_was_not_prepacked(today):
    restored = restore("orbax-0.2-unpacked")
    upgraded = fp8.upgrade(restored, model.forward, ABSTRACT, model.X, recipe=RECIPE, prepack=False)
    assert_same(upgraded, today["params"])


def test_what_is_fp8_is_read_from_the_stored_tree():
    upgraded = fp8.upgrade(restore("orbax-0.2-rowwise"), model.forward, ABSTRACT, model.X)
    assert not isinstance(todays_params()["table"], fp8.Fp8Array)
    assert_same(upgraded, todays_params(where=lambda _: True, lookup_tables=True))


def test_upgrading_an_array_that_was_quantized_by_hand():
    w, x = random_fp8(0, (8, 8), (4, 2), wide=BF16), np.ones((2, 8), BF16)
    restored = {"data": w.data.T, "scale": w.scale.T}
    assert_same(fp8.upgrade(restored, lambda w, x: x @ w, jax.eval_shape(lambda: w), x), w)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"recipe": "rowwise"}, {}, "cannot upgrade 'layers/0/rows'.*pass the recipe"),
        ({"prepack": True}, {}, r"cannot upgrade 'partial'.*\(8, 10\).*and the prepack"),
        ({}, {"square": None}, "stored tree has no 'square'"),
        ({}, {"extra": np.ones(2)}, "no place for the stored 'extra'"),
        ({}, {"table": np.ones(2)}, r"'table' has shape \(2,\)"),
    ],
)
def test_a_wrong_upgrade_names_its_cause(options, change, message):
    restored = restore("orbax-0.2-unpacked") | change
    options = {"recipe": RECIPE, "prepack": False} | options
    with pytest.raises(ValueError, match=message):
        fp8.upgrade(restored, model.forward, ABSTRACT, model.X, **options)


def test_a_cache_must_be_declared_to_upgrade():
    like = {"params": ABSTRACT, "cache": model.cache()}
    with pytest.raises(ValueError, match="'cache'.*give params an Fp8Array"):
        fp8.upgrade(restore("orbax-0.2"), with_cache, like, model.X, recipe=RECIPE)
