"""Transformations of an Fp8Array's leaves: right, or loud."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.optional import import_or_skip
from tests.support import (
    E4M3FN,
    F32,
    compiled,
    dequantized,
    f64,
    normal,
    random_fp8,
    run_on_kernels,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def column_sums(w, specs, out=None, **options):
    @jax.shard_map(in_specs=(specs,), out_specs=P(out), **options)
    def sums(w):
        return lax.psum(fp8.rewrite(jnp.dot)(jnp.ones(w.shape[0]), w), "x")

    return jax.jit(sums)(jax.device_put(w, specs))


def partial_blocks():
    return fp8.Fp8Array(np.ones((448, 1), E4M3FN), np.float32([[1], [2], [4], [8]]), (128, 1))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_that_cuts_a_block(mesh, check_vma):
    w = partial_blocks()
    assert column_sums(w, fp8.shardings(w, P("x")), check_vma=check_vma) == 1408
    with pytest.raises(ValueError, match="from 448 to 224 .* wrong scales.*jax_fp8.shardings"):
        column_sums(w, P("x"), check_vma=check_vma)


def test_cut_blocks_may_be_gathered_again(mesh):
    @jax.shard_map(in_specs=P("x"), out_specs=P(), check_vma=False)
    def total(w):
        return fp8.sum(jax.tree.map(lambda leaf: lax.all_gather(leaf, "x", tiled=True), w))

    assert total(jax.device_put(partial_blocks(), P("x"))) == 1408


def test_partial_blocks_do_not_leave_a_shard_map(mesh):
    quantize = jax.shard_map(
        lambda x: fp8.quantize(x, block=(128, 1)), in_specs=P("x"), out_specs=P("x")
    )
    with pytest.raises(ValueError, match="wrong scales"):
        quantize(jax.device_put(normal(0, (448, 2)), P("x"))).dequantize()


def test_a_prepacked_weight_under_shard_map(mesh):
    wide, x = np.tri(256, dtype=F32), np.ones((1, 256), F32)
    w = fp8.quantize_params(lambda w, x: x @ w, wide, x, recipe="blockwise")
    specs = fp8.shardings(w, P("x", "y"))
    assert_allclose(np.asarray(column_sums(w, specs, "y"))[[0, 128]], [256, 128], rtol=1e-6)
    with pytest.warns(UserWarning, match="prepacked .* array's axis .*jax_fp8.shardings"):
        column_sums(w, P("x", "y"), "y")
    plain = fp8.quantize_params(lambda w, x: x @ w, wide, x, recipe="blockwise", prepack=False)
    assert_allclose(np.asarray(column_sums(plain, P("x", "y"), "y"))[[0, 128]], [256, 128], 1e-6)


def test_right_specs_once_do_not_excuse_wrong_ones_later(mesh):
    w = fp8.prepack(random_fp8(0, (8, 8), (4, 4)), 0)
    w = jax.device_put(w, P("x", "y"))
    jax.tree.map(lambda *_: None, fp8.shardings(w, P("y", "x")), w)
    with pytest.warns(UserWarning, match="prepacked"):
        jax.shard_map(fp8.sum, in_specs=P("x", "y"), out_specs=P(), check_vma=False)(w)


@pytest.mark.parametrize("block", [None, (None, 1), (8, 4), (5, 7), (32, 1)], ids=str)
@pytest.mark.parametrize("spec", [P(None, "x"), P("x", "y"), P(("y", "x"))], ids=str)
def test_a_models_own_specs(mesh, block, spec):
    params = {"w": fp8.prepack(random_fp8(0, (24, 16), block), 0), "b": normal(1, (16,))}
    specs = fp8.shardings(params, {"w": spec, "b": P()})
    named = fp8.shardings(params, {"w": NamedSharding(mesh, spec), "b": NamedSharding(mesh, P())})
    placed = jax.device_put(params, named)
    assert placed["w"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    assert_array_equal(f64(jax.device_get(placed["w"])), f64(params["w"]))

    def widen(params):
        return params["w"].dequantize()

    by_shard = jax.shard_map(widen, in_specs=(specs,), out_specs=spec)
    for function in jax.jit(widen, in_shardings=(named,)), jax.jit(by_shard):
        assert_array_equal(run_on_kernels(function, placed), widen(params))
        assert "all-gather" not in compiled(function, placed) or block == (8, 4)


def test_a_scale_follows_where_it_can():
    mesh = jax.make_mesh((4,), ("x",))

    def leaves(block, spec, **options):
        w = fp8.prepack(random_fp8(0, (32, 16), block), 0)
        return jax.tree.leaves(fp8.shardings(w, spec, **options))

    assert leaves((None, 1), P(None, "x"), mesh=mesh) == [P("x", None), P("x", None)]
    assert leaves((None, 1), P("x"), mesh=mesh) == [P(None, "x"), P(None, None)]
    assert leaves((8, 1), P("x"), mesh=mesh) == [P(None, "x"), P(None, "x")]
    assert leaves((16, 1), P("x"), mesh=mesh) == [P(None, "x"), P(None, None)]
    assert leaves((16, 1), P("x")) == [P(None, "x"), P(None, "x")]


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


def test_a_whole_array_leaves_shard_map_by_its_specs(mesh):
    w = fp8.prepack(random_fp8(0, (8, 16), (4, 4)), 0)
    specs = fp8.shardings(w, P("x", "y"))
    result = jax.shard_map(lambda w: w, in_specs=(specs,), out_specs=specs)(
        jax.device_put(w, specs)
    )
    assert_array_equal(f64(jax.device_get(result)), f64(w))


def test_mapping_a_permuted_axis():
    codes = np.arange(8).reshape(2, 2, 2).astype(E4M3FN)
    w = fp8.prepack(fp8.Fp8Array(codes, np.ones((2, 2, 2), F32)), 1)
    mapped = jax.vmap(lambda w: jnp.ones(2) @ w, 1)
    for function in mapped, jax.jit(mapped):
        with pytest.raises(ValueError, match=r"was mapped.*prepack\(q, \(\)\)"):
            function(w)
        assert_array_equal(function(fp8.prepack(w, ())), [[4, 6], [8, 10]])


@pytest.mark.parametrize(("block", "axes"), [((2, 1, 3), (0, 1, 2)), ((3, 1, 2), (2, 1, 0))])
def test_mapping_an_axis_that_lies_in_its_place(block, axes):
    w = random_fp8(0, (6, 6, 6), block).transpose(axes)
    assert_array_equal(jax.vmap(fp8.Fp8Array.dequantize, 1, 1)(w), w.dequantize())


def test_indexing_leaves_under_an_outer_vmap():
    w = fp8.prepack(random_fp8(0, (3, 2, 4, 5), (1, 1, 2, 1)), 2)
    first = jax.vmap(lambda w: jax.tree.map(lambda leaf: leaf[0], w).dequantize(), 1)(w)
    assert_array_equal(first, w.dequantize()[0])


@pytest.mark.parametrize("change", [lambda a: a[..., 0], lambda a: a.reshape(15, 4)])
def test_changing_the_rank_among_permuted_axes(change):
    w = fp8.prepack(random_fp8(0, (3, 4, 5), (1, 1, 1)), 1)
    with pytest.raises(ValueError, match="only its leading stack axes"):
        jax.tree.map(change, w).dequantize()


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("packed", [(), 0])
def test_a_new_axis_goes_where_it_was_asked_for(axis, packed):
    w = fp8.prepack(random_fp8(0, (6, 5), (4, 2)), packed)
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3, axis), w)
    assert_array_equal(f64(stack), np.stack([f64(w)] * 3, axis))


def test_a_mapped_axis_comes_back():
    w = random_fp8(0, (256, 3), (128, 1))
    result = jax.vmap(lambda w: w, 1, 1)(w)
    assert jax.tree.structure(result) == jax.tree.structure(w)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: jax.tree.map(lambda leaf: leaf[:, 0], w),
        lambda w: lax.map(fp8.sum, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 1, 0), w)),
        lambda w: jax.vmap(lambda w: w, 0, 1)(w),
    ],
)
def test_equal_lengths_leave_the_axis_in_doubt(change):
    with pytest.warns(UserWarning, match="a permuted one is just as long"):
        change(fp8.prepack(random_fp8(0, (2, 2, 2), (1, 1, 1)), 1))


@pytest.mark.parametrize("mesh", [AxisType.Auto], indirect=True)
def test_one_array_passed_several_times(mesh):
    w = random_fp8(0, (384, 384), (128, 128))

    def widen(arrays, *wide):
        specs = fp8.shardings(arrays, wide)
        return jax.shard_map(lambda *ws: dequantized(ws), in_specs=specs, out_specs=wide)(*arrays)

    crossed, twin = (P("x", "y"), P("y", "x")), jax.tree.map(lambda leaf: leaf, w)
    for result in *widen((w,) * 4, P("x"), P(), P("x", "y"), P("x")), *widen((w, twin), *crossed):
        assert_array_equal(result, w.dequantize())
    with pytest.raises(ValueError, match="twice, with different specs"):
        widen((w, w), *crossed)


@pytest.mark.parametrize("mesh", [AxisType.Explicit], indirect=True)
def test_specs_that_shard_map_infers(mesh):
    w = fp8.prepack(random_fp8(0, (24, 16), (5, 7)), 0)
    placed = jax.device_put(w, fp8.shardings(w, P("x", "y")))
    widen = jax.shard_map(fp8.Fp8Array.dequantize, out_specs=P("x", "y"))
    assert_array_equal(jax.jit(widen)(placed), w.dequantize())


def test_changes_that_keep_every_block():
    short, long = (fp8.prepack(random_fp8(0, (n, 384), (128, 128)), 0) for n in (200, 400))
    assert_array_equal(f64(jax.tree.map(lambda _, leaf: leaf, short, long)), f64(long))
    flat = jax.tree.map(jnp.ravel, short)
    again = jax.tree.map(lambda leaf, old: leaf.reshape(old.shape), flat, short)
    assert_array_equal(f64(again), f64(short))
    plain = fp8.prepack(short, ())
    assert_array_equal(f64(jax.tree.map(jnp.transpose, plain)), f64(plain).T)


def filled(rows, value):
    scale = np.full((-(-rows // 128), 1), value, F32)
    return fp8.Fp8Array(np.ones((rows, 1), E4M3FN), scale, (128, 1))


def join_leaves(*parts):
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def test_joining_blocks(tmp_path):
    parts = filled(64, 1), filled(128, 100)
    assert fp8.concatenate(parts)[64, 0] == 100
    spoilt = join_leaves(*parts)
    for use in (
        fp8.Fp8Array.dequantize,
        jax.jit(fp8.sum),
        lambda q: q.T.astype(F32)[0],
        lambda q: fp8.save(tmp_path / "a.safetensors", {"q": q}),
        fp8.Fp8Array.__getstate__,
    ):
        use(filled(192, 1))
        with pytest.raises(ValueError, match="wrong scales.*jax_fp8.concatenate"):
            use(spoilt)
    assert join_leaves(filled(128, 1), filled(256, 100))[128, 0] == 100
    with pytest.warns(UserWarning, match="right only if no block was cut"):
        assert join_leaves(filled(128, 1), filled(64, 100))[128, 0] == 100


def test_joining_a_permuted_axis():
    w = fp8.prepack(random_fp8(0, (4, 4), (None, 1)), 0)
    with pytest.warns(UserWarning, match="array's axis 1"):
        assert join_leaves(w, w).shape == (4, 8)


def test_trees_are_equal_whatever_their_shapes():
    traces = []
    function = jax.jit(lambda q: traces.append(1) or q)
    for rows in 128, 128:
        function(function(filled(rows, 1)))
    assert len(traces) == 1
    assert jax.tree.structure(filled(64, 1)) == jax.tree.structure(filled(256, 1))


def test_other_leaves_pass_quietly():
    w = fp8.prepack(random_fp8(0, (6, 4), (4, 1)), 0)
    with warnings.catch_warnings(action="error"):
        assert jax.tree.leaves(jax.tree.map(lambda a: a.astype(F32).sum().ndim, w)) == [0, 0]
        shapes = jax.tree.map(lambda a: a.dtype.name, w)
        assert_array_equal(f64(jax.tree.map(lambda _, a: a, shapes, w)), f64(w))


def test_the_first_releases_static_part():
    w = fp8.prepack(random_fp8(0, (6, 4), (4, 1)), 0)
    again = fp8.Fp8Array.tree_unflatten(((4,), (1, 0), F32), jax.tree.leaves(w))
    assert jax.tree.structure(again) == jax.tree.structure(w)
    assert_array_equal(f64(again), f64(w))


def two_layers(params, x):
    return x @ params["a"] @ params["b"]


PARAMS, X = {"a": normal(0, (8, 16)), "b": normal(1, (16, 4))}, normal(2, (2, 8))


def test_abstract_parameters_make_an_orbax_target(tmp_path):
    ocp, mesh = import_or_skip("orbax.checkpoint"), jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    params = fp8.quantize_params(two_layers, PARAMS, X)
    rows = NamedSharding(mesh, P("x"))
    abstract = {k: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=rows) for k, v in PARAMS.items()}
    target = fp8.quantize_params(two_layers, abstract, X)
    assert jax.tree.structure(target) == jax.tree.structure(params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "params", target)
    assert restored["a"].sharding.is_equivalent_to(rows, 2)
    jax.tree.map(assert_array_equal, dequantized(restored), dequantized(params))
    unplaced = fp8.quantize_params(two_layers, jax.eval_shape(lambda: PARAMS), X)
    assert jax.tree.map(jnp.shape, unplaced)["b"].tree_flatten()[0] == ((4, 16), (4, 1))
