"""Transformations of an Fp8Array's leaves: right, or an error."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F32,
    FP8,
    bits,
    compiled,
    dequantized,
    f64,
    lying,
    normal,
    random_fp8,
    run_on_kernels,
)
from tests.support.optional import import_or_skip

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WRONG_SCALES = "wrong scales.*jax_fp8.concatenate"
ARITHMETIC = "must be uint8; got float32.*is_leaf"


def test_the_leaves_are_bytes_and_a_scale_along_the_arrays_own_axes():
    q = random_fp8(0, (3, 8, 5), (1, 4, 2), FP8[1])
    for each in q, fp8.prepack(q, 1), lying(q, 1), fp8.Fp8Array(q.data, q.scale, q.block):
        (codes_key, codes), (scale_key, scale) = jax.tree.leaves_with_path(each)
        assert jax.tree_util.keystr(codes_key + scale_key) == ".codes_e5m2.scales"
        assert_array_equal(codes, bits(q.data), strict=True)
        assert_array_equal(scale, q.scale, strict=True)
        assert jax.tree.structure(each) == jax.tree.structure(q)
        assert (each.data.dtype, each.block) == (FP8[1], (1, 4, 2))


def test_a_transposed_array_makes_its_leaves_once():
    w = random_fp8(0, (6, 4), (4, 2))
    turned = w.T
    jax.jit(lambda: jax.tree.leaves(turned))()  # This must leave no tracer behind.
    assert jax.tree.leaves(turned)[0] is jax.tree.leaves(turned)[0]
    assert_array_equal(f64(turned), f64(w).T)
    abstract = jax.eval_shape(lambda: w).T
    assert [leaf.shape for leaf in jax.tree.leaves(abstract)] == [(4, 6), (2, 2)]


# Mapping, slicing and joining.


@pytest.mark.parametrize(
    "block", [(1, 2, 3), (2, 1, 3), (4, 3, 1), (None, 1, 4), (4, None, 1)], ids=str
)
def test_vmap_takes_the_axis_that_is_meant(block):
    w, axis = fp8.prepack(random_fp8(0, (6, 6, 6), block), 1), block.index(1)
    assert_array_equal(jax.vmap(fp8.Fp8Array.dequantize, axis, axis)(w), w.dequantize())
    moved = jax.vmap(lambda w: w, axis, 1)(w)
    assert_array_equal(f64(moved), np.moveaxis(f64(w), axis, 1))
    assert jax.tree.structure(jax.vmap(lambda w: w, axis, axis)(w)) == jax.tree.structure(w)


def test_scan_takes_the_first_axis_of_a_transposed_array():
    w = random_fp8(0, (4, 4, 4), (2, None, 1)).T
    assert_array_equal(lax.map(fp8.Fp8Array.dequantize, w), f64(w).astype(F32))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_new_axis_goes_where_it_was_asked_for(axis):
    w = fp8.prepack(random_fp8(0, (6, 5), (4, 2)), 0)
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3, axis), w)
    assert_array_equal(f64(stack), np.stack([f64(w)] * 3, axis))
    assert_array_equal(stack.T.dequantize(), f64(stack).T.astype(F32))


def join_leaves(*parts):
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


@pytest.mark.parametrize("block", [(1, None), (2, 2), (1, 3)], ids=str)
def test_a_prepacked_array_is_sliced_and_joined_along_the_axis_that_is_meant(block):
    w = fp8.prepack(random_fp8(0, (4, 4), block), 0)
    assert_array_equal(f64(join_leaves(w, w)), np.concatenate([f64(w)] * 2))
    assert_array_equal(f64(jax.tree.map(lambda a: a[len(a) // 2 :], w)), f64(w)[2:])


def filled(rows, value):
    scale = np.full((-(-rows // 128), 1), value, F32)
    return fp8.Fp8Array(np.ones((rows, 1), E4M3FN), scale, (128, 1))


def test_joining_blocks(tmp_path):
    assert join_leaves(filled(128, 1), filled(256, 100))[128, 0] == 100
    parts = filled(100, 1), filled(100, 100)
    assert fp8.concatenate(parts)[100, 0] == 100
    spoilt = join_leaves(*parts)
    for use in (
        fp8.Fp8Array.dequantize,
        jax.jit(fp8.sum),
        fp8.rewrite(jnp.sum),
        lambda q: q.T.astype(F32)[0],
        lambda q: fp8.save(tmp_path / "a.safetensors", {"q": q}),
        lambda q: pickle.loads(pickle.dumps(q)).dequantize(),
    ):
        use(filled(200, 1))
        with pytest.raises(ValueError, match=WRONG_SCALES):
            use(spoilt)
    with pytest.raises(ValueError, match="length=64"):
        join_leaves(filled(64, 1), filled(128, 100))


@pytest.mark.parametrize(
    ("shape", "block", "change"),
    [
        ((8, 3), (4, 1), lambda a: a[1:]),
        ((8, 3), (4, 1), lambda a: a[:6]),
        ((8, 3), (4, 1), lambda a: a[1]),
        ((5, 3), (4, 1), lambda a: a[1:]),
        ((8, 4), (4, None), lambda a: a[1]),
        ((4, 8), (None, 4), lambda a: a[:, 1]),
        ((8, 8), (4, 4), jnp.ravel),
        ((4, 3), (None, 1), lambda a: a[2:]),
        ((4, 3), (None, 1), lambda a: jnp.concatenate([a, a])),
        ((4, 3), None, lambda a: jnp.concatenate([a, a])),
    ],
)
def test_a_change_that_misplaces_scales_is_refused(shape, block, change):
    changed = jax.tree.map(change, random_fp8(0, shape, block))
    with pytest.raises(ValueError, match=WRONG_SCALES):
        changed.dequantize()
    assert "data=" in repr(changed)


def test_changes_that_keep_every_block():
    w = random_fp8(0, (10, 12), (4, 3))
    flat = jax.tree.map(jnp.ravel, w)
    assert_array_equal(f64(jax.tree.map(lambda a, old: a.reshape(old.shape), flat, w)), f64(w))
    assert_array_equal(f64(jax.tree.map(jnp.transpose, w)), f64(w).T)
    lone = random_fp8(0, (3, 5), (4, 1))
    assert_array_equal(f64(jax.tree.map(lambda a: a[:2], lone)), f64(lone)[:2])


def test_trees_are_equal_whatever_their_numbers_of_whole_blocks():
    traces = []
    function = jax.jit(lambda q: traces.append(1) or q)
    for rows in 128, 128:
        function(function(filled(rows, 1)))
    assert len(traces) == 1
    assert jax.tree.structure(filled(128, 1)) == jax.tree.structure(filled(256, 1))


def test_other_leaves_pass_quietly():
    w = random_fp8(0, (6, 4), (4, 1))
    assert jax.tree.leaves(jax.tree.map(lambda a: a.astype(F32).sum().ndim, w)) == [0, 0]
    names = jax.tree.map(lambda a: a.dtype.name, w)
    assert_array_equal(f64(jax.tree.map(lambda _, a: a, names, w)), f64(w))


# Arithmetic.


def with_optax(update):
    return lambda q: update(import_or_skip("optax"), q)


@pytest.mark.parametrize(
    "change",
    [
        lambda q: jax.tree.map(lambda a: a / 2, q),
        lambda q: jax.tree.map(lambda a: a * 0.5, q),
        lambda q: jax.tree.map(lambda a, b: (a + b) / 2, q, q),
        lambda q: jax.tree.map(lambda a: a.astype(F32), q),
        lambda q: jax.tree.map(lambda a: a + normal(0, a.shape), q),
        with_optax(lambda optax, q: optax.incremental_update(q, q, 0.1)),
        with_optax(lambda optax, q: optax.ema(0.9).update(q, optax.ema(0.9).init(q))[0]),
    ],
    ids=["quotient", "factor", "mean", "cast", "noise", "incremental_update", "ema"],
)
def test_arithmetic_on_both_leaves_is_refused(change):
    changed = change(random_fp8(0, (4, 4), (None, 1)))
    for use in fp8.Fp8Array.dequantize, lambda q: q.data, jax.jit(fp8.rewrite(jnp.sum)):
        with pytest.raises(TypeError, match=ARITHMETIC):
            use(changed)


def on_floats(function, tree):
    return jax.tree.map(lambda a: function(a) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree)


@pytest.mark.parametrize("scale_dtype", [F32, E8M0], ids=str)
def test_arithmetic_on_the_floating_leaves_is_right(scale_dtype):
    w, x = random_fp8(0, (8, 4), (4, 1), scale_dtype=scale_dtype), normal(1, (2, 8))
    cast = on_floats(lambda a: a.astype(BF16), w)
    assert_allclose(f64(cast), f64(w), rtol=2**-8)
    assert_allclose(run_on_kernels(fp8.dot, x, cast), x @ f64(cast), rtol=1e-5, atol=1e-5)
    assert_array_equal(f64(on_floats(lambda a: a.astype(F32) / 2, w)), f64(w) / 2)


@pytest.mark.parametrize(
    "make",
    [
        fp8.quantize,
        lambda w: fp8.quantize(w, scale=0.5),
        lambda w: fp8.quantize(w, block=(2, 2), scale_dtype=E8M0).T,
        lambda w: fp8.quantize(w)[::-1],
        lambda w: fp8.Fp8Array(w.astype(E4M3FN), 0.5),
    ],
)
@pytest.mark.parametrize("use", [fp8.sum, lambda q: q.data.astype(F32).sum()])
def test_a_gradient_is_never_lost_with_the_bytes(make, use):
    with pytest.raises(TypeError, match="frozen"):
        jax.grad(lambda w: jax.jit(use)(make(w)))(normal(0, (4, 4)))


def test_the_data_of_a_quantized_tracer_has_a_casts_gradient():
    def total(w):
        q = fp8.quantize(w, scale=0.25)
        return (q.data.astype(F32) * q.scale).sum()

    assert_array_equal(jax.grad(total)(normal(0, (4, 4))), np.ones((4, 4)))


# On a mesh.


def column_sums(w, specs, out=None, **options):
    @jax.shard_map(in_specs=(specs,), out_specs=P(out), **options)
    def sums(w):
        return lax.psum(fp8.rewrite(jnp.dot)(jnp.ones(w.shape[0]), w), "x")

    return jax.jit(sums)(jax.device_put(w, specs))


def partial_blocks():
    return fp8.Fp8Array(np.ones((448, 1), E4M3FN), np.float32([[1], [2], [4], [8]]), (128, 1))


def test_a_prepacked_weight_under_shard_map(mesh):
    wide, x = np.tri(256, dtype=F32), np.ones((1, 256), F32)
    w = fp8.quantize_params(lambda w, x: x @ w, wide, x, recipe="blockwise")
    for specs in P("x", "y"), fp8.shardings(w, P("x", "y")):
        assert_allclose(np.asarray(column_sums(w, specs, "y"))[[0, 128]], [256, 128], rtol=1e-6)


def test_a_shard_that_cuts_a_block(mesh):
    w = partial_blocks()
    assert column_sums(w, fp8.shardings(w, P("x"))) == 1408
    with pytest.raises(ValueError, match=r"448.*\(224, 1\).*wrong scales.*jax_fp8.shardings"):
        column_sums(w, P("x"))
    # Without these types nothing says which mesh axis split the codes.
    with pytest.raises(ValueError, match=WRONG_SCALES):
        column_sums(w, fp8.shardings(w, P("x")), check_vma=False)
    smaller = fp8.concatenate(fp8.split(w, 2))
    assert column_sums(smaller, P("x"), check_vma=False) == 1408


def test_cut_blocks_may_be_gathered_again(mesh):
    @jax.shard_map(in_specs=P("x"), out_specs=P(), check_vma=False)
    def total(w):
        return fp8.sum(jax.tree.map(lambda leaf: lax.all_gather(leaf, "x", tiled=True), w))

    assert total(jax.device_put(partial_blocks(), P("x"))) == 1408


def test_a_shard_that_moves_to_another_device_does_not_take_that_ones_scales(mesh):
    w = partial_blocks()
    specs = fp8.shardings(w, P("x"))

    @jax.shard_map(in_specs=(specs,), out_specs=P("x"))
    def swapped(w):
        return lax.ppermute(w, "x", [(0, 1), (1, 0)]).dequantize()

    with pytest.raises(ValueError, match=WRONG_SCALES):
        swapped(jax.device_put(w, specs))


def test_partial_blocks_do_not_leave_a_shard_map(mesh):
    quantize = jax.shard_map(
        lambda x: fp8.quantize(x, block=(128, 1)), in_specs=P("x"), out_specs=P("x")
    )
    with pytest.raises(ValueError, match=WRONG_SCALES):
        quantize(jax.device_put(normal(0, (448, 2)), P("x"))).dequantize()


SPECS = P(None, "x"), P("x", "y"), P(("y", "x"))
# Shards that cut blocks across two mesh axes, whose order the types do not give.
UNSETTLED = [((5, 7), SPECS[1]), ((5, 7), SPECS[2]), ((8, 4), SPECS[2])]


@pytest.mark.parametrize("block", [None, (None, 1), (8, 4), (5, 7), (32, 1)], ids=str)
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_models_own_specs(mesh, block, spec):
    params = {"w": random_fp8(0, (24, 16), block), "b": normal(1, (16,))}
    specs = fp8.shardings(params, {"w": spec, "b": P()})
    named = fp8.shardings(params, {"w": NamedSharding(mesh, spec), "b": NamedSharding(mesh, P())})
    placed = jax.device_put(params, named)
    assert placed["w"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    assert_array_equal(f64(jax.device_get(placed["w"])), f64(params["w"]))

    def widen(params):
        return params["w"].dequantize()

    by_shard = jax.shard_map(widen, in_specs=(specs,), out_specs=spec)
    if (block, spec) in UNSETTLED:
        with pytest.raises(ValueError, match="wrong scales.*rewrite outside"):
            jax.jit(by_shard)(placed)
        inner = jax.shard_map(lambda w: w * 1, in_specs=spec, out_specs=spec)
        by_shard = fp8.rewrite(lambda params: inner(params["w"]))
    for function in jax.jit(widen, in_shardings=(named,)), jax.jit(by_shard):
        assert_array_equal(run_on_kernels(function, placed), widen(params))
        assert "all-gather" not in compiled(function, placed) or block == (8, 4)


def test_a_scale_follows_where_it_can():
    mesh = jax.make_mesh((4,), ("x",))

    def leaves(block, spec, **options):
        return jax.tree.leaves(fp8.shardings(random_fp8(0, (32, 16), block), spec, **options))

    assert leaves((None, 1), P(None, "x"), mesh=mesh) == [P(None, "x"), P(None, "x")]
    assert leaves((None, 1), P("x"), mesh=mesh) == [P("x", None), P(None, None)]
    assert leaves((8, 1), P("x"), mesh=mesh) == [P("x", None), P("x", None)]
    assert leaves((16, 1), P("x"), mesh=mesh) == [P("x", None), P(None, None)]
    assert leaves((16, 1), P("x")) == [P("x", None), P("x", None)]


def test_shardings_take_a_prefix_and_name_a_bad_entry():
    mesh, w = jax.make_mesh((4,), ("x",)), random_fp8(0, (8, 8))
    params = {"layers": [w, normal(0, (8,))], "head": w}
    specs = fp8.shardings(params, {"layers": P("x"), "head": None}, mesh=mesh)
    assert jax.tree.leaves(specs) == [P("x", None), P(None, None), P("x")]
    for bad, error, message in (
        (P("x", None, None), ValueError, "too few axes"),
        (P("z"), ValueError, "the mesh's axes are"),
        ("x", TypeError, "NamedSharding or PartitionSpec; got str"),
    ):
        with pytest.raises(error, match=rf"params8\['head'\].*{message}"):
            fp8.shardings(params, {"layers": P(), "head": bad}, mesh=mesh)


@pytest.mark.parametrize("block", [(4, 4), (3, 4)], ids=str)
def test_a_whole_array_leaves_shard_map_by_its_specs(mesh, block):
    w = random_fp8(0, (8, 16), block)
    specs = fp8.shardings(w, P("x", "y"))
    same = jax.shard_map(lambda w: w, in_specs=(specs,), out_specs=specs)
    assert_array_equal(f64(jax.device_get(same(jax.device_put(w, specs)))), f64(w))


@pytest.mark.parametrize("mesh", [AxisType.Auto], indirect=True)
def test_one_array_passed_several_times(mesh):
    w, wide = random_fp8(0, (384, 384), (128, 128)), (P("x"), P(), P(None, "x"), P("y"))
    specs = fp8.shardings((w,) * 4, wide)
    for result in jax.shard_map(lambda *ws: dequantized(ws), in_specs=specs, out_specs=wide)(
        w, w, w, w
    ):
        assert_array_equal(result, w.dequantize())


@pytest.mark.parametrize("mesh", [AxisType.Explicit], indirect=True)
def test_specs_that_shard_map_infers(mesh):
    w = random_fp8(0, (24, 16), (5, 4))
    placed = jax.device_put(w, fp8.shardings(w, P("x", "y")))
    widen = jax.shard_map(fp8.Fp8Array.dequantize, out_specs=P("x", "y"))
    assert_array_equal(jax.jit(widen)(placed), w.dequantize())


# Orbax.


def two_layers(params, x):
    return x @ params["a"] @ params["b"]


PARAMS, X = {"a": normal(0, (16, 16)), "b": normal(1, (16, 8))}, normal(2, (2, 16))


def quantized(params, **options):
    return fp8.quantize_params(two_layers, params, X, where=lambda _: True, **options)


@pytest.fixture
def restore(tmp_path):
    with import_or_skip("orbax.checkpoint").StandardCheckpointer() as checkpointer:

        def saved_and_restored(tree, target):
            checkpointer.save(tmp_path / "params", tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "params", target)

        yield saved_and_restored


@pytest.mark.parametrize("prepack", [True, False])
def test_abstract_parameters_make_an_orbax_target(restore, prepack):
    rows = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), P("x"))
    abstract = {k: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=rows) for k, v in PARAMS.items()}
    params = quantized(PARAMS, recipe="blockwise")
    restored = restore(params, quantized(abstract, recipe="blockwise", prepack=prepack))
    assert restored["a"].sharding.is_equivalent_to(rows, 2)
    jax.tree.map(assert_array_equal, dequantized(restored), dequantized(params))


def test_orbax_does_not_read_bytes_in_another_format(restore):
    with pytest.raises(ValueError, match="codes_e5m2"):
        restore({"w": random_fp8(0, (4, 4))}, {"w": random_fp8(0, (4, 4), dtype=FP8[1])})
