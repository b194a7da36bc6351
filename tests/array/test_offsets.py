"""An Fp8Array's offset, which everything that takes the array must honour."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import BF16, E3M4, F32, calls, dequantized, f64, large_ops, run_on_kernels
from tests.support.optional import import_or_skip


def integers(seed, shape, dtype=F32, size=4):
    return np.random.default_rng(seed).integers(-size, size + 1, shape).astype(dtype)


def around(seed, shape, offset_shape, dtype=F32):
    """Small integers, so that every product is exact."""
    scale = np.exp2(integers(seed + 1, (*shape[:-1], 1), size=1))
    offset = integers(seed + 2, offset_shape, size=40)
    return fp8.Fp8Array(integers(seed, shape, E3M4), scale, dtype=dtype, offset=offset)


def test_it_stands_for_data_times_scale_plus_offset():
    q = fp8.Fp8Array(np.array([[1, 2], [3, 4]], E3M4), 0.5, offset=np.array([10, 20], F32))
    assert_array_equal(q.dequantize(), [[10.5, 21], [11.5, 22]])
    assert q.offset.shape == (1, 2) and q.nbytes == 4 + 4 + 8 and "offset=float32[1, 2]" in repr(q)
    keys = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert keys == [".codes_e3m4", ".scales", ".offset"]
    plain = fp8.Fp8Array(q.data, 0.5)
    assert plain.offset is None and len(jax.tree.leaves(plain)) == 2


def test_quantize_rounds_what_the_offset_leaves():
    x = 1000 + integers(0, (4, 32)) / 4
    assert_array_equal(fp8.quantize(x, E3M4, scale=1.0, offset=1000).dequantize(), x)
    gradient = jax.grad(lambda x: fp8.dot(x[0], fp8.quantize(x, offset=x.mean(0)).T).sum())(x)
    assert_allclose(gradient[1], x[0], rtol=1e-6)


def test_a_bad_offset_is_refused():
    with pytest.raises(ValueError, match=r"offset of shape \(1, 3\) does not broadcast"):
        fp8.Fp8Array(np.zeros((2, 2), E3M4), 1, offset=np.zeros(3, F32))
    with pytest.raises(TypeError, match="offset's dtype"):
        fp8.quantize(np.zeros((2, 2), F32), offset=np.zeros(2, np.int32))
    q = around(0, (4, 8), (1, 8))
    with pytest.raises(ValueError, match="cannot have an offset of shape"):
        jax.tree.map(lambda a, b: jnp.concatenate([a, b]), q, q).dequantize()


MOVES = {
    "transpose": lambda m, x: x.transpose(2, 0, 1),
    "split an axis": lambda m, x: x.reshape(3, 6, 2, 4),
    "merge": lambda m, x: x.reshape(18, 8),
    "slice": lambda m, x: x[1:, ::2, 2:7],
    "reverse": lambda m, x: x[::-1, :, ::-1],
    "rows": lambda m, x: x[:, np.array([5, 0, 0])],
    "entries": lambda m, x: x[np.array([2, 0])],
    "a traced entry": lambda m, x: x[jnp.int32(1)],
    "stack": lambda m, x: m.stack([x, x[::-1]], 1),
    "join": lambda m, x: m.concatenate([x, x[:1]]),
    "join the rows": lambda m, x: m.concatenate(m.split(x, 2, 1)[::-1], 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves(name):
    q = around(0, (3, 6, 8), (3, 1, 8))
    result = MOVES[name](fp8, q)
    assert_array_equal(f64(result), MOVES[name](jnp, q.dequantize()))
    # Merging the entries with their rows would need an offset for each element.
    assert isinstance(result, fp8.Fp8Array) == (name != "merge")


@pytest.mark.parametrize("kind", ["max", "min", "sum", "absmax"])
def test_reductions(kind):
    q = around(0, (6, 8), (1, 8))
    plain = (lambda x, axis: jnp.abs(x).max(axis)) if kind == "absmax" else getattr(jnp, kind)
    assert_array_equal(getattr(fp8, kind)(q, 1), plain(q.dequantize(), 1))
    assert_array_equal(fp8.rewrite(lambda x: plain(x, 1))(q), plain(q.dequantize(), 1))


@pytest.mark.parametrize("offsets", [(1, 1, 16), (2, 1, 16), (1, 12, 1), (1, 1, 1), (2, 12, 16)])
@pytest.mark.parametrize("both", [False, True])
def test_products(offsets, both):
    w = around(0, (2, 12, 16), offsets)
    x = around(5, (2, 3, 16), (2, 1, 16)) if both else integers(5, (2, 3, 16))

    def product(x, w):
        return jax.nn.relu(jnp.einsum("bmk,bnk->bmn", x, w))

    expected = product(*dequantized((x, w)))
    assert_array_equal(run_on_kernels(jax.jit(fp8.rewrite(product, strict=True)), x, w), expected)
    assert_array_equal(jax.nn.relu(run_on_kernels(fp8.einsum, "bmk,bnk->bmn", x, w)), expected)


def test_experts():
    w, x, sizes = around(0, (3, 16, 8), (3, 16, 1)), integers(5, (9, 16)), np.array([2, 0, 5])
    expected = lax.ragged_dot(x, w.dequantize(), sizes)
    assert_array_equal(run_on_kernels(fp8.ragged_dot, x, w, sizes), expected)
    assert_array_equal(
        run_on_kernels(fp8.rewrite(lax.ragged_dot, strict=True), x, w, sizes), expected
    )


def test_a_bf16_result_is_rounded_once():
    w, x = around(0, (16, 8), (16, 1), BF16), integers(5, (3, 16), BF16)
    expected = (f64(x) @ f64(w)).astype(BF16)
    assert_array_equal(x @ w, expected)
    assert_array_equal(fp8.rewrite(jnp.dot)(x, w), expected)


def tied(table, tokens, gain):
    x = jnp.take(table, tokens, 0, fill_value=0) + gain
    return (x @ table.T).sum(), table[tokens]


def test_a_tied_table_is_never_widened():
    args = around(0, (512, 32), (1, 32)), np.array([3, 511, 600]), integers(5, 32, size=1)
    function = fp8.rewrite(tied, strict=True)
    for ours, theirs in zip(function(*args), tied(*dequantized(args)), strict=True):
        assert_allclose(ours, theirs, rtol=1e-6)
    assert calls(function, *args) == 1 and not large_ops(function, *args, size=512 * 32)

    gradient = jax.grad(lambda *args: function(*args)[0], 2)
    expected = jax.grad(lambda *args: tied(*args)[0], 2)(*dequantized(args))
    assert_allclose(gradient(*args), expected, rtol=1e-6)
    assert not large_ops(gradient, *args, size=512 * 32)


def test_zeros_among_its_elements_are_exact_and_reported():
    def masked(x, w):
        return x @ jnp.where(jnp.arange(8) < 3, w, 0)

    args = integers(5, (3, 16)), around(0, (16, 8), (16, 1))
    assert_array_equal(fp8.rewrite(masked)(*args), masked(*dequantized(args)))
    with pytest.raises(fp8.RewriteError, match="no exact zero"):
        fp8.rewrite(masked, strict=True)(*args)


def by_hand(edit):
    def attention(q, k, v):
        scores = edit(jnp.einsum("btnh,bsnh->bnts", q, k) / 8)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v)

    return attention


SEEN = np.arange(20) < 15
ATTENTIONS = {
    "masked": by_hand(lambda s: jnp.where(SEEN, s, -1e9)),
    "a small fill": by_hand(lambda s: jnp.where(SEEN, s, -3)),
    "a soft cap": by_hand(lambda s: 5 * jnp.tanh(s / 5)),
    "logsumexp": lambda *args: fp8.dot_product_attention(*args, return_residual=True),
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("offsets", [(2, 1, 2, 8), (1, 20, 1, 1)], ids=["channels", "positions"])
def test_attention(name, offsets):
    q, k, v = integers(0, (2, 3, 2, 8)) / 32, *(around(i, (2, 20, 2, 8), offsets) for i in (1, 5))
    function = fp8.rewrite(ATTENTIONS[name], strict=True)
    actual, expected = function(q, k, v), ATTENTIONS[name](q, *dequantized((k, v)))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=2e-4), actual, expected)
    assert calls(function, q, k, v, target="attention") == 1


@pytest.mark.parametrize("spec", [P("x", "y"), P(("x", "y"))], ids=str)
def test_on_a_mesh(mesh, spec):
    w, x = around(0, (16, 8), (1, 8)), integers(5, (3, 8))
    placed = jax.device_put(w, fp8.shardings(w, spec))
    whole = P() if mesh.explicit_axes else None

    def head(x, w):
        return jnp.einsum("mk,nk->mn", x, w, out_sharding=whole)

    def gathered(x, w):
        for axis, names in enumerate(spec):
            w = lax.all_gather(w, names, axis=axis, tiled=True)
        return lax.pmax(x @ w.T, ("x", "y"))

    for function in head, jax.shard_map(gathered, in_specs=(P(), spec), out_specs=P()):
        result = run_on_kernels(jax.jit(fp8.rewrite(function, strict=True)), x, placed)
        assert_array_equal(result, x @ f64(w).T)


def through_a_file(tree, path):
    fp8.save(path / "w.safetensors", tree)
    return fp8.load(path / "w.safetensors", shardings=jax.devices()[1])


def through_flax(tree, path):
    serialization = import_or_skip("flax.serialization")
    return serialization.from_bytes(tree, serialization.to_bytes(tree))


def through_orbax(tree, path):
    with import_or_skip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "w", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "w", jax.tree.map(jnp.zeros_like, tree))


def through_an_export(tree, path):
    saved = jax.export.export(jax.jit(lambda tree: tree))(tree).serialize()
    return jax.export.deserialize(saved).call(tree)


def through_pickle(tree, path):
    return pickle.loads(pickle.dumps(tree))


@pytest.mark.parametrize(
    "store", [through_a_file, through_flax, through_orbax, through_an_export, through_pickle]
)
def test_every_stored_form(store, tmp_path):
    tree = {"head": around(0, (6, 8), (1, 8)).T, "more": [fp8.quantize(np.eye(3, dtype=F32), E3M4)]}
    result = store(tree, tmp_path)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    jax.tree.map(assert_array_equal, result, tree)


@pytest.mark.parametrize(
    ("array", "version"),
    [
        (lambda x: fp8.quantize(x), "1"),
        (lambda x: fp8.quantize(x, offset=1), "3"),
        (lambda x: fp8.quantize(x, E3M4), "3"),
        (lambda x: x.astype(E3M4), "3"),
    ],
)
def test_a_file_takes_a_new_version_only_if_it_needs_one(array, version, tmp_path):
    path, w = tmp_path / "w.safetensors", array(np.eye(3, dtype=F32))
    fp8.save(path, {"w": w})
    length = int.from_bytes(path.read_bytes()[:8], "little")
    assert (
        json.loads(path.read_bytes()[8 : 8 + length])["__metadata__"]["jax_fp8.version"] == version
    )
    (loaded,) = fp8.load(path).values()
    assert loaded.dtype == w.dtype
    assert_array_equal(f64(loaded), f64(w))
