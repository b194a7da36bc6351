"""What the rewriter fuses, and what it must merely keep right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E4M3FNUZ, E5M2, E5M2FNUZ
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    bits,
    calls,
    dq,
    f64,
    large_ops,
    lowered,
    run_on_kernels,
    widens_fp8,
)

N = 32


class Inputs(dict):
    """Small integers and powers of two, so that every fused order of operations is exact."""

    __getattr__ = dict.__getitem__


jax.tree_util.register_pytree_node(
    Inputs,
    lambda x: (x.values(), tuple(x)),
    lambda keys, values: Inputs(zip(keys, values, strict=True)),
)


def make_inputs():
    rng = np.random.default_rng(0)

    def integers(dtype, *shape):
        return jnp.asarray(rng.integers(-2, 3, shape).astype(dtype))

    def powers(*shape):
        return jnp.asarray(np.exp2(rng.integers(-2, 1, shape)), F32)

    return Inputs(
        **{name: integers(E4M3FN, N, N) for name in "abc"},
        **{name: integers(E4M3FN, 4, N, N) for name in ("a3", "b3")},
        **{name: integers(F32, N, N) for name in ("x", "matrix")},
        **{name: integers(F32, N) for name in ("bias", "bias2")},
        odd_a=integers(E4M3FN, 7, 13),
        odd_b=integers(E4M3FN, 13, 5),
        e5=integers(E5M2, N, N),
        fnuz=integers(E4M3FNUZ, N, N),
        e5fnuz=integers(E5M2FNUZ, N, N),
        s=powers(),
        t=powers(),
        row=powers(N, 1),
        col=powers(N),
        batch=powers(4, 1, 1),
        tiles=powers(4, 4),
        partial=powers(3, 3),
        k_rows=powers(N, 4),
        k_cols=powers(4, N),
        table=powers(8, N),
        mask=jnp.asarray(rng.random((N, N)) < 0.5),
        rows=jnp.asarray(rng.permutation(N)),
        start=jnp.int32(2),
    )


V = make_inputs()


def da(v):
    return dq(v.a, v.s)


def db(v):
    return dq(v.b, v.t)


def y(v):
    return da(v) @ db(v)


def requantize(x):
    return jnp.clip(x * 16, -448, 448).astype(E4M3FN)


def repeated(scale, size):
    return jnp.repeat(jnp.repeat(scale, size, 0), size, 1)[:N, :N]


def tiled_sum(v):
    partials = jnp.einsum(
        "mtk,tkn->tmn", v.a.reshape(N, 4, 8), v.b.reshape(4, 8, N), preferred_element_type=F32
    )
    return (partials * v.k_rows.T[:, :, None] * v.k_cols[:, None, :]).sum(0) + v.bias


# All that follows the dot runs inside the call, and nothing operand-sized is made before it.
WHOLLY_FUSED = {
    "bare, wide result": lambda v: jnp.dot(v.a, v.b, preferred_element_type=F32),
    "bare, FP8 result": lambda v: v.a @ v.b,
    "converts": lambda v: v.a.astype(BF16) @ v.b.astype(BF16),
    "scale first": lambda v: (v.s * v.a.astype(F32)) @ (v.t * v.b.astype(F32)),
    "divided": lambda v: (v.a.astype(F32) / v.s) @ (v.b.astype(F32) / v.t),
    "16-bit scales": lambda v: dq(v.a, v.s, F16) @ dq(v.b, v.t, F16),
    "scales after": lambda v: v.s * (v.a.astype(F32) @ v.b.astype(F32)) / v.t,
    "reshape": lambda v: dq(v.a3, v.s).reshape(-1, N) @ db(v),
    "transposes": lambda v: da(v).T @ db(v).T,
    "odd sizes": lambda v: dq(v.odd_a, v.s) @ dq(v.odd_b, v.t),
    **{
        f"layout {s}": lambda v, s=s: jnp.einsum(s, da(v), db(v))
        for s in ("mk,nk->mn", "km,kn->mn", "km,nk->mn", "mk,kn->nm")
    },
    "batch": lambda v: dq(v.a3, v.s) @ dq(v.b3, v.t),
    "inner batch": lambda v: jnp.einsum("mbk,nbk->bmn", dq(v.a3, v.s), dq(v.b3, v.t)),
    "bias after reshape": lambda v: (
        (dq(v.a3, v.s).reshape(-1, N) @ db(v)).reshape(4, N, N) + v.bias
    ),
    "sides of split rows": lambda v: (
        (dq(v.a3, v.s).reshape(-1, N) @ db(v)).reshape(4, N, N) * v.batch + v.matrix
    ),
    "sides of split columns": lambda v: (
        (da(v) @ dq(v.b, v.col)).reshape(N, 4, 8) + v.k_rows[:, :, None]
    ),
    "merged axes": lambda v: (dq(v.a3, v.s) @ db(v)).reshape(-1, N) + v.bias,
    "constant": lambda v: 3 * y(v),
    "matrix bias": lambda v: y(v) + v.matrix,
    "FP8 matrix bias": lambda v: y(v) + dq(v.c, v.s),
    "vector bias": lambda v: y(v) + v.bias,
    "relu": lambda v: jax.nn.relu(y(v) + v.bias),
    "gelu": lambda v: jax.nn.gelu(y(v) + v.bias),
    "gelu and its input": lambda v: (lambda z: (jax.nn.gelu(z), z))(y(v) + v.bias),
    "requantize": lambda v: requantize(jax.nn.relu(y(v) + v.bias)),
    "requantize by a scale": lambda v: requantize(y(v) / v.s),
    "requantize with absmax": lambda v: (lambda z: (requantize(z), jnp.abs(z).max()))(y(v)),
    "through FP8 and back": lambda v: (y(v) * 37).astype(E4M3FN).astype(F32) + v.bias,
    "e4m3 by e5m2": lambda v: da(v) @ dq(v.e5, v.t),
    "fnuz": lambda v: dq(v.fnuz, v.s) @ dq(v.e5fnuz, v.t),
    "row and column scales": lambda v: dq(v.a, v.row) @ dq(v.b, v.col),
    "scales along K": lambda v: dq(v.a, v.col) @ dq(v.b, v.row),
    "batch scales": lambda v: dq(v.a3, v.batch) @ dq(v.b3, v.batch),
    "blocks by broadcast": lambda v: (
        v.x @ dq(v.b, jnp.broadcast_to(v.tiles[:, None, :, None], (4, 8, 4, 8)).reshape(N, N))
    ),
    "blocks by repeat": lambda v: v.x @ dq(v.b, repeated(v.tiles, 8)),
    "partial blocks by repeat": lambda v: v.x @ dq(v.b, repeated(v.partial, 12)),
    "blocks by reshape": lambda v: (
        v.x @ dq(v.b.reshape(4, 8, 4, 8), v.tiles[:, None, :, None]).reshape(N, N)
    ),
    "blocks by partial dots": tiled_sum,
    "E8M0 scales": lambda v: v.x @ dq(v.b, v.col.astype(E8M0)),
    "wide lhs": lambda v: v.x @ db(v),
    "wide rhs": lambda v: da(v) @ v.x.T,
    "e5m2 by e5m2": lambda v: dq(v.e5, v.s) @ dq(v.e5, v.t),
    "second convert": lambda v: da(v).astype(BF16) @ db(v).astype(BF16),
    "two scales": lambda v: (da(v) * v.row) @ db(v),
    "negation": lambda v: -da(v) @ db(v),
    "entry of a stack": lambda v: v.x @ dq(v.b3, v.batch)[1],
    "dynamic entry of a stack": lambda v: v.x @ dq(v.b3, v.batch)[v.start],
    "f32 bias on bf16": lambda v: (dq(v.a, v.s, BF16) @ dq(v.b, v.t, BF16)) + v.bias,
    "two biases": lambda v: y(v) + v.bias + v.bias2[:, None],
    "residual": lambda v: jax.nn.relu(y(v)) + v.x,
    "silu": lambda v: jax.nn.silu(y(v)),
    "exact gelu": lambda v: jax.nn.gelu(y(v), approximate=False),
    **{
        name: lambda v, name=name: getattr(jax.nn, name)(y(v) + v.bias)
        for name in ("elu", "softplus", "mish", "leaky_relu", "hard_swish", "relu6", "selu")
    },
    "absmax beside a wide result": lambda v: (lambda z: (z, jnp.abs(z).max()))(y(v)),
    "absmax alone": lambda v: jnp.abs(y(v)).max(),
    "broadcast side": lambda v: (
        y(v) + jnp.broadcast_to(v.bias.astype(BF16).reshape(1, N), (N, N)).astype(F32)
    ),
    "repeated side": lambda v: y(v) * jnp.repeat(v.tiles[0], 8),
    "computed side": lambda v: y(v) * jnp.exp2(v.bias),
    "mask": lambda v: jnp.where(v.mask, y(v), 0),
    "mask as a result": lambda v: y(v) > v.bias,
    "powers": lambda v: (lambda z: (z**3, (jnp.abs(z) + 1) ** -2))(y(v)),
    "transposed before the bias": lambda v: (da(v) @ db(v)).T + v.bias,
}

# The FP8 data is rearranged first, but never widened.
MOVED = {
    "slice": lambda v: dq(v.a, v.row)[3:29:2, 4:] @ dq(v.b, repeated(v.tiles, 8))[4:],
    "dynamic slice": lambda v: (
        lax.dynamic_slice(dq(v.a, v.row), (v.start, v.start), (20, 30)) @ db(v)[2:]
    ),
    "broadcast": lambda v: jnp.broadcast_to(dq(v.a, v.row), (4, N, N)) @ dq(v.b3, v.t),
    "zero padding": lambda v: (
        jnp.pad(dq(v.a, v.row), ((1, 2), (0, 3))) @ jnp.pad(db(v), ((0, 3), (0, 0)))
    ),
    "where": lambda v: jnp.where(v.mask, da(v), 0) @ jnp.where(v.mask, 0, db(v)),
    "where hides a NaN scale": lambda v: (
        jnp.where(v.row > 0.3, dq(v.a, jnp.where(v.row > 0.3, v.row, jnp.nan)), 0) @ db(v)
    ),
    "where between two": lambda v: v.x @ jnp.where(v.row > 0.3, db(v), dq(v.c, v.col)),
    "concatenate N": lambda v: v.x @ jnp.concatenate([db(v), dq(v.c, v.col)], 1),
    "concatenate K": lambda v: (
        jnp.concatenate([da(v), dq(v.c, v.row)], 1) @ jnp.concatenate([db(v), da(v)])
    ),
    "gather": lambda v: dq(v.a, v.row)[v.rows] @ db(v),
    "take": lambda v: v.x @ jnp.take(dq(v.b, repeated(v.tiles, 8)), v.rows, axis=1),
    "reverse": lambda v: dq(v.a, v.row)[::-1] @ db(v),
    "split": lambda v: v.x @ jnp.split(dq(v.b, v.col), 2, 1)[1],
    "stack": lambda v: v.x @ jnp.stack([db(v), dq(v.c, v.col)]),
    "unstack": lambda v: v.x @ jnp.unstack(dq(v.b3, v.batch))[2],
    "batch axis last": lambda v: jnp.einsum("mkb,nkb->bmn", dq(v.a3, v.s), dq(v.b3, v.t)),
    "reshape across a transpose": lambda v: (
        dq(v.a3, v.batch).transpose(1, 0, 2).reshape(-1, N) @ db(v)
    ),
}

SEVERAL = {
    "one dq, several dots": (2, lambda v: (lambda w: (v.x @ w, w @ v.x))(db(v))),
    "gating": (2, lambda v: jax.nn.silu(y(v)) * (da(v) @ dq(v.c, v.t))),
    "dq outside a loop": (
        1,
        lambda v: (lambda w: lax.fori_loop(0, v.start, lambda _, x: x @ w, v.x))(db(v)),
    ),
    "partial dots in a loop": (
        2,
        lambda v: sum(
            (v.x[:, k : k + 16] @ v.b[k : k + 16].astype(F32)) * v.table[k // 16] for k in (0, 16)
        ),
    ),
}

STAYS_RIGHT = {
    "nonzero padding": lambda v: jnp.pad(da(v), ((0, 1), (0, 0)), constant_values=3) @ db(v),
    "nonzero where": lambda v: jnp.where(v.mask, da(v), 2) @ db(v),
    "zero point": lambda v: v.x @ ((v.b.astype(F32) - 1) * v.t),
    "dividing by FP8": lambda v: v.x @ (v.s / jnp.where(v.b == 0, 1, v.b.astype(F32))),
    "negative scale and relu": lambda v: jax.nn.relu(dq(v.a, -v.s) @ db(v)) * -v.t,
    "row bias on a square": lambda v: y(v) + v.bias[:, None],
    "max over one axis": lambda v: (lambda z: (z, jnp.abs(z).max(0)))(y(v)),
    "plain max": lambda v: (-jnp.abs(y(v))).max(),
    "side from the product": lambda v: (lambda z: z - z.max(1, keepdims=True))(y(v)),
    "product with its transpose": lambda v: (lambda z: z + z.T)(y(v)),
    "scaled by its own absmax": lambda v: (lambda z: z / jnp.abs(z).max())(y(v)),
    "other users": lambda v: (lambda z: (z + v.bias, jnp.cumsum(z), z[0]))(y(v)),
    "growing broadcast": lambda v: y(v) + v.batch,
    "reshape with no common axes": lambda v: (da(v)[:6] @ db(v)[:, :4]).reshape(4, 6) + v.bias[:6],
    "sum over rows": lambda v: ((dq(v.a3, v.s) @ db(v)) * v.batch).sum(0),
    "sum of biased partial dots": lambda v: (dq(v.a3, v.s) @ dq(v.b3, v.t) + v.bias).sum(0),
    "sum of masked partial dots": lambda v: (dq(v.a3, v.s) @ dq(v.b3, v.t) * v.matrix).sum(0),
    "sum of a constant": lambda v: ((dq(v.a3, v.s) @ dq(v.b3, v.t)) ** 0).sum(0),
    "an index narrower than its stack": lambda v: (
        v.x[:, :2] @ lax.dynamic_index_in_dim(db(v).reshape(256, 2, 2), jnp.int8(5), 0, False)
    ),
    "cast to integers": lambda v: (y(v) * 0.3).astype(jnp.int32) + 1,
    "integer side": lambda v: y(v) * v.rows,
    "overflow as written": lambda v: (y(v) * 300).astype(E4M3FN),
    "FP8 arithmetic": lambda v: (v.a * v.c * 3).astype(F32) @ db(v),
    "random keys": lambda v: y(v) * jax.random.bernoulli(jax.random.key(0), 0.5, (N, N)),
    "more steps than fit": lambda v: sum([y(v), *(v.bias * i for i in range(90))]),
    "more results than fit": lambda v: (lambda z: [z + i for i in range(12)])(y(v)),
    "a long chain of scales": lambda v: v.x @ jax.tree.reduce(jnp.multiply, [-1.0] * 301, db(v)),
}


def check(function, strict=True):
    rewritten = jax.jit(fp8.rewrite(function, strict=strict))
    for actual, expected in zip(*map(jax.tree.leaves, (rewritten(V), function(V))), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # Only transcendental functions and divisions are inexact here.
        np.testing.assert_allclose(f64(actual), f64(expected), rtol=1e-6, atol=2e-6)
    return rewritten


@pytest.mark.parametrize("name", WHOLLY_FUSED)
def test_wholly_fused(name):
    rewritten = check(WHOLLY_FUSED[name])
    run_on_kernels(rewritten, V)
    assert calls(rewritten, V) == 1
    assert not large_ops(rewritten, V, size=N * N)


@pytest.mark.parametrize("name", MOVED)
def test_movement_after_dequantizing(name):
    rewritten = check(MOVED[name])
    (dot,) = fp8.explain(MOVED[name])(V).dots
    assert (dot.fused, dot.reason, calls(rewritten, V)) == (True, "", 1)
    assert not widens_fp8(rewritten, V)


@pytest.mark.parametrize("name", SEVERAL)
def test_one_call_a_product(name):
    count, function = SEVERAL[name]
    rewritten = check(function)
    assert calls(rewritten, V) == count
    assert not {"multiply", "add", "dot"} & set(large_ops(rewritten, V, size=N * N))
    assert not widens_fp8(rewritten, V)


@pytest.mark.parametrize("name", STAYS_RIGHT)
def test_stays_right(name):
    check(STAYS_RIGHT[name], strict=False)


def test_a_scale_is_passed_only_for_an_fp8_array():
    def roles(function):
        return lowered(fp8.rewrite(function), V).split('operands = "')[1].split('"')[0]

    assert roles(WHOLLY_FUSED["converts"]) == "lhs rhs"
    assert roles(WHOLLY_FUSED["matrix bias"]) == "lhs lhs_scale rhs rhs_scale side"
    assert roles(WHOLLY_FUSED["FP8 matrix bias"]) == "lhs lhs_scale rhs rhs_scale side side"


REDUCTIONS = {
    "max": lambda v: v.a.max(),
    "min of an axis": lambda v: v.a.min(0),
    "sum": lambda v: v.a.astype(F32).sum(1),
    "absmax": lambda v: jnp.abs(v.a).max(1),
    "scaled max": lambda v: dq(v.a, -v.row).max(0),
    "scaled absmax": lambda v: jnp.abs(dq(v.a, repeated(v.tiles, 8), BF16)).astype(F32).max(),
    "ours, on a dequantized array": lambda v: fp8.minmax(dq(v.a, v.row, BF16), 1),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    rewritten = check(REDUCTIONS[name])
    assert calls(rewritten, V, target="reduce") == 1
    assert "scaled max" in name or not large_ops(rewritten, V, size=N * N)


def test_rewritten_max_keeps_nan():
    x = np.array([1, -np.nan, 2] * 50, E4M3FN)
    assert np.isnan(f64(fp8.rewrite(jnp.max)(x)))


@pytest.mark.parametrize("multiplier", [2.0**126, 2.0**127, -3e38, np.finfo(F32).max, 0])
@pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "reference"])
def test_quantizing_by_a_multiplier_whose_reciprocal_is_subnormal(multiplier, kernel, monkeypatch):
    def quantize(x, multiplier):
        return jnp.clip(x * multiplier, -448, 448).astype(E4M3FN)

    if not kernel:
        monkeypatch.setattr(fp8.ffi.Request, "kernel", lambda *_: None)
    # A shape of its own, so that neither case finds the other's program in a cache.
    args = np.array([0, 2.0**-124, -(2.0**-121), 1] * (3 + kernel), F32), np.float32(multiplier)
    rewritten = fp8.rewrite(quantize)
    assert_array_equal(f64(jax.jit(rewritten)(*args)), f64(quantize(*args)))
    assert calls(rewritten, *args, target="quantize") == kernel


@pytest.mark.parametrize("wide", [F32, BF16], ids=str)
@pytest.mark.parametrize("spelling", ["divide", "multiply", "static"])
def test_handwritten_quantization(wide, spelling):
    def quantize(x):
        largest = jnp.abs(x).max(1, keepdims=True)
        scaled = {
            "divide": lambda: x / (largest / 448),
            "multiply": lambda: x * (448 / largest),
            "static": lambda: x / 0.01,
        }
        return jnp.clip(scaled[spelling](), -448, 448).astype(E4M3FN)

    x = np.random.default_rng(0).standard_normal((N, N)).astype(wide)
    x[0, :2] = np.inf, -np.inf
    actual, expected = fp8.rewrite(quantize)(x), quantize(x)
    assert_array_equal(np.isnan(f64(actual)), np.isnan(f64(expected)))
    assert np.abs(bits(actual).astype(int) - bits(expected))[~np.isnan(f64(expected))].max() <= 1
    assert calls(fp8.rewrite(quantize), x, target="quantize") == 1
    assert calls(fp8.rewrite(quantize), x, target="reduce") == (
        wide == BF16 and spelling != "static"
    )


@pytest.mark.parametrize("name", ["scaled_dot", "scaled_matmul"])
def test_jax_scaled_products(name):
    scales = jnp.broadcast_to(v_scales := V.k_rows[:, :2].astype(E8M0), (4, N, 2))
    if name == "scaled_dot":
        numbers = (((2,), (2,)), ((0,), (0,)))

        def function(a, b, s):
            return lax.scaled_dot(
                a,
                b,
                lhs_scale=s,
                rhs_scale=s,
                dimension_numbers=numbers,
                preferred_element_type=F32,
            )
    else:

        def function(a, b, s):
            return jax.nn.scaled_matmul(a, b, s, s)

    rewritten, wide = fp8.rewrite(function, strict=True), np.repeat(f64(v_scales), 16, 1)
    assert calls(rewritten, V.a3, V.b3, scales) == 1
    assert_array_equal(
        rewritten(V.a3, V.b3, scales), np.einsum("bmk,bnk->bmn", f64(V.a3) * wide, f64(V.b3) * wide)
    )


def test_exp2_is_accurate_over_its_whole_range():
    x = np.linspace(-125, 125, 4001, dtype=F32)[:, None]
    function = fp8.rewrite(lambda x, w: jnp.exp2(x @ w))
    one = fp8.Fp8Array(np.ones((1, 1), E5M2), 1.0)
    assert fp8.explain(function)(x, one).dots[0].epilogue == ("pow",)
    np.testing.assert_allclose(f64(function(x, one)), np.exp2(f64(x)), rtol=2**-22)


def test_x64_mode():
    with jax.enable_x64():
        assert calls(check(WHOLLY_FUSED["gelu"]), V) == 1
        in_f64 = check(
            lambda v: dq(v.a, 0.1, jnp.float64) @ dq(v.b, 0.3, jnp.float64), strict=False
        )
        assert calls(in_f64, V) == 0
        check(lambda v: y(v).astype(jnp.float64) * 0.1)
        check(lambda v: lax.scan(lambda x, w: (x @ w, None), v.x, dq(v.b3, v.batch))[0])


def test_function_without_fp8_is_untouched():
    def model(x):
        return jax.nn.softmax(jnp.tanh(x.astype(BF16) @ x.T.astype(BF16) * 0.1) + jnp.abs(x).max())

    assert_array_equal(bits(fp8.rewrite(model)(V.x)), bits(model(V.x)))
    assert_array_equal(bits(jax.jit(fp8.rewrite(model))(V.x)), bits(jax.jit(model)(V.x)))
    assert "jax_fp8" not in lowered(fp8.rewrite(model), V.x)
