"""`dot_product_attention` and its kernels, against NumPy in float64."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8,
    assert_within,
    calls,
    compiled,
    f64,
    large_ops,
    launches,
    lying,
    normal,
    random_fp8,
    rounding,
)

PER_VECTOR = (1, 1, 1, None)
FILL = -0.7 * float(np.finfo(np.float32).max)
attend = fp8.dot_product_attention


def oracle(q, k, v, bias=0.0, visible=True, scale=None):
    """The result, the logsumexp, and a bound on the error of f32 arithmetic."""
    q = f64(q)
    k, v = (np.repeat(f64(x), q.shape[2] // x.shape[2], 2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = np.where(visible, np.einsum("btnd,bsnd->bnts", q, k) * scale + f64(bias), FILL)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    mix = functools.partial(np.einsum, "bnts,bsnd->btnd", weights / total)
    # An error in a score is a relative error in its weight. Errors in long sums add as a walk does.
    size = np.einsum("btnd,bsnd->bnts", np.abs(q), np.abs(k)).max() * abs(scale)
    roundings = 8 + 4 * (size + np.abs(f64(bias)).max()) + k.shape[1] ** 0.5
    logsumexp = (top + np.log(total))[..., 0].transpose(0, 2, 1)
    return mix(v), logsumexp, roundings * 2.0**-24 * mix(np.abs(v))


def assert_attention(actual, *args, **options):
    expected, _, bound = oracle(*args, **options)
    assert_within(actual, expected, bound + rounding(actual.dtype) * (np.abs(expected) + bound))


def on_kernel(kernel, *args, **options):
    with launches() as seen:
        result = jax.block_until_ready(attend(*args, **options))
    assert seen[f"attention_{kernel}"] == 1
    return result


def operands(rows, length, heads=4, kv_heads=2, depth=40, batch=2, dtype=E4M3FN):
    shape = batch, length, kv_heads, depth
    k, v = (random_fp8(seed, shape, PER_VECTOR, dtype) for seed in (1, 2))
    return normal(0, (batch, rows, heads, depth)), k, v


KERNELS = pytest.mark.parametrize(("rows", "kernel"), [(1, "stream"), (29, "blocked")])


def test_the_signature_is_jaxs():
    def describe(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert describe(attend) == describe(jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    ("rows", "length", "heads", "depth", "kernel"),
    [
        (1, 1, 2, 1, "stream"),
        (1, 1300, 6, 128, "stream"),
        (2, 67, 8, 80, "stream"),
        (7, 1100, 4, 33, "blocked"),
        (70, 300, 6, 64, "blocked"),
        (5, 9, 4, 1030, "blocked"),
    ],
)
def test_sizes_at_every_level(level, rows, length, heads, depth, kernel):
    q, k, v = operands(rows, length, heads, depth=depth)
    assert_attention(on_kernel(kernel, q, k, v), q, k, v)


@KERNELS
@pytest.mark.parametrize("dtype", [*FP8, BF16, F16, F32], ids=str)
def test_bare_and_wide_keys(rows, kernel, dtype):
    q = normal(0, (1, rows, 2, 48), F32 if dtype in FP8 else dtype)
    k, v = (normal(seed, (1, 70, 1, 48), dtype) for seed in (1, 2))
    # By default, bf16 weights would be rounded as `jax.nn.dot_product_attention` rounds them.
    with jax.default_matmul_precision("highest" if dtype == BF16 else None):
        result = on_kernel(kernel, q, k, v)
    assert result.dtype == q.dtype
    assert_attention(result, q, k, v)


@KERNELS
@pytest.mark.parametrize(
    ("block", "scale_dtype"),
    [(None, F32), ((1, 16, 1, None), BF16), ((1, 1, 1, 32), E8M0), ((None, None, 1, 1), F32)],
)
@pytest.mark.parametrize("last", [3, 1], ids=["vectors contiguous", "positions contiguous"])
def test_any_scales_in_either_order(rows, kernel, block, scale_dtype, last):
    q = normal(0, (2, rows, 4, 72))
    k, v = (
        lying(random_fp8(seed, (2, 300, 2, 72), block, scale_dtype=scale_dtype), last)
        for seed in (1, 2)
    )
    assert_attention(on_kernel(kernel, q, k, v), q, k, v)
    assert not large_ops(attend, q, k, v, size=k.size)


def test_heads_that_lie_innermost_are_copied():
    q, k, v = operands(1, 50)
    assert_attention(on_kernel("stream", q, lying(k, 2), v), q, k, v)


def masks(rows, length):
    """Each as the options that ask for it, and what they make visible."""
    t, s = np.arange(rows)[:, None], np.arange(length)
    lengths = np.array([length - 40, 17], np.int32)
    scattered = np.random.default_rng(0).random((2, 4, rows, length)) < 0.3
    islands = (s // 100 % 3 == 1)[None, None, None]
    return {
        "causal": ({"is_causal": True}, s <= t),
        "window": ({"local_window_size": (3, 290)}, (t <= s + 3) & (t >= s - 290)),
        "padded": ({"key_value_seq_lengths": lengths}, s < lengths[:, None, None, None]),
        "scattered": ({"mask": scattered}, scattered),
        "islands": ({"mask": islands, "is_causal": rows > 1}, islands & ((s <= t) | (rows == 1))),
    }


@pytest.mark.parametrize(("rows", "kernel"), [(1, "stream"), (9, "blocked"), (310, "blocked")])
@pytest.mark.parametrize("kind", masks(1, 100))
def test_masks(level, rows, kernel, kind):
    q, k, v = operands(rows, 1100, depth=24)
    options, visible = masks(rows, 1100)[kind]
    assert_attention(on_kernel(kernel, q, k, v, **options), q, k, v, visible=visible)


def with_nan(x, where):
    data = np.where(where, np.nan, np.asarray(x.data, np.float32)).astype(x.data.dtype)
    return fp8.Fp8Array(data, np.where(where, np.nan, x.scale), x.block)


@KERNELS
@pytest.mark.parametrize("spelling", ["mask", "bias"])
@pytest.mark.parametrize("last", [3, 1])
def test_a_nan_reaches_only_the_rows_that_see_it(rows, kernel, spelling, last):
    q, k, v = operands(rows, 700)
    s = np.arange(700)
    visible = ((s <= 290 + np.arange(rows)[:, None]) & (s != 7))[None, None]
    options = {"mask": visible} if spelling == "mask" else {"bias": np.where(visible, 0, -1e9)}
    spoilt = ((s > 300) | (s == 7))[:, None, None]
    poisoned = [lying(with_nan(x, spoilt), last) for x in (k, v)]
    result = on_kernel(kernel, q, *poisoned, **options)
    assert_attention(result[:, :11], q[:, :11], k, v, visible=visible[:, :, :11])
    assert np.isnan(result[:, 11:]).all()


@pytest.mark.parametrize(("rows", "kernel"), [(2, "stream"), (40, "blocked")])
def test_a_row_that_sees_no_key_is_the_mean_of_the_values(rows, kernel):
    q, k, v = operands(rows, 1200)
    visible = np.ones((2, 1, rows, 1200), bool)
    visible[0, :, 1], visible[1], visible[..., 1100:] = False, False, False
    result = on_kernel(kernel, q, k, v, mask=visible)
    assert_attention(result, q, k, v, visible=visible)
    np.testing.assert_allclose(result[1, 0, 0], f64(v)[1, :, 0].mean(0), atol=1e-5)
    assert np.isnan(on_kernel(kernel, q, k, v, bias=np.where(visible, 0, -np.inf))[1]).all()


@KERNELS
@pytest.mark.parametrize("shape", [(2, 4, None, 300), (4, 1, 300), (300,), (2, 1, None, 1)])
def test_bias_scale_and_residual(rows, kernel, shape):
    q, k, v = operands(rows, 300)
    bias = normal(3, [n or rows for n in shape], BF16)
    result, residual = on_kernel(kernel, q, k, v, bias, scale=-0.3, return_residual=True)
    assert_attention(result, q, k, v, bias, scale=-0.3)
    np.testing.assert_allclose(residual, oracle(q, k, v, bias, scale=-0.3)[1], atol=1e-4)


def test_the_remaining_options_do_as_jaxs():
    q, k, v = (f64(x)[0].astype(F32) for x in operands(9, 20, batch=1))

    def run(function, scale, window):
        lengths = {"query_seq_lengths": [5], "key_value_seq_lengths": [11]}
        return function(
            q, k, v, scale=scale, local_window_size=window, return_residual=True, **lengths
        )

    ours = jax.jit(functools.partial(run, attend))(0.2, (4, 1))
    for actual, expected in zip(ours, run(jax.nn.dot_product_attention, 0.2, (4, 1)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "shapes",
    [((2, 0, 4, 8), (2, 5, 2, 8)), ((2, 3, 4, 8), (2, 0, 2, 8)), ((0, 3, 4, 8), (0, 5, 2, 8))],
)
def test_empty_axes(shapes):
    q, k = (normal(0, shape) for shape in shapes)
    np.testing.assert_array_equal(attend(q, k, k), np.zeros(q.shape))


@pytest.mark.parametrize(
    "change",
    [
        {"query": normal(0, (2, 3, 3, 40))},
        {"query": normal(0, (2, 3, 4, 41))},
        {"query": normal(0, (2, 3, 4, 40), BF16)},
        {"value": random_fp8(0, (2, 11, 2, 40))},
        {"mask": np.ones((3, 10), np.float32)},
        {"mask": np.ones((3, 9), bool)},
        {"key_value_seq_lengths": np.ones(3, np.int32)},
        {"implementation": "fast"},
    ],
)
def test_errors_are_jaxs(change):
    args = dict(zip(("query", "key", "value"), operands(3, 10), strict=True)) | change
    wide = {n: x.dequantize() if isinstance(x, fp8.Fp8Array) else x for n, x in args.items()}
    with pytest.raises((TypeError, ValueError)) as expected:
        jax.nn.dot_product_attention(**wide)
    with pytest.raises(expected.type) as actual:
        attend(**args)
    assert str(actual.value) == str(expected.value)


def test_no_score_matrix_or_mask_is_in_memory():
    q, k, v = operands(512, 512, depth=8, batch=1)
    function = functools.partial(attend, is_causal=True, local_window_size=100)
    assert calls(function, q, k, v, target="attention") == 1
    assert not large_ops(function, q, k, v, size=512 * 512)


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, None), (None, 0, None, 0)])
def test_vmap_is_one_call(axes):
    q, k, v = operands(3, 40)
    given = q, k, v, np.random.default_rng(0).random((2, 1, 3, 40)) < 0.7
    args = [x[0] if axis is None else x for x, axis in zip(given, axes, strict=True)]
    function = jax.vmap(lambda q, k, v, mask: attend(q, k, v, mask=mask), axes)
    full = [np.broadcast_to(f64(x), whole.shape) for x, whole in zip(args, given, strict=True)]
    assert_attention(function(*args), *full[:3], visible=full[3] > 0)
    assert calls(function, *args, target="attention") == 1


@pytest.mark.parametrize("rewrite", [lambda f: f, fp8.rewrite], ids=["alone", "rewritten"])
def test_derivatives_are_the_references(rewrite):
    q, k, v = operands(5, 30)
    bias, wide_v = normal(3, (4, 5, 30)), v.dequantize()

    def loss(function, q, k, v, bias):
        return jnp.sin(function(q, k, v, bias, is_causal=True)).sum()

    ours = jax.grad(rewrite(functools.partial(loss, attend)), (0, 2, 3))(q, k, wide_v, bias)
    theirs = jax.grad(functools.partial(loss, jax.nn.dot_product_attention), (0, 2, 3))
    for actual, expected in zip(ours, theirs(q, k.dequantize(), wide_v, bias), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_gradients_pass_straight_through_quantize_and_stop_at_stored_fp8():
    q, k, v = operands(5, 30)
    wide = k.dequantize()
    ours = jax.grad(lambda x: attend(q, fp8.quantize(x), v).sum())(wide)
    rounded = fp8.quantize(wide).dequantize()
    theirs = jax.grad(lambda x: jax.nn.dot_product_attention(q, x, v.dequantize()).sum())(rounded)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match="frozen"):
        jax.grad(lambda k: attend(q, k, v).sum(), allow_int=True)(k)


@pytest.mark.parametrize(
    ("query_spec", "cache_spec"),
    [
        (jax.P("x", None, "y"), jax.P("x", None, "y")),
        (jax.P("y", "x"), jax.P("y")),
        (jax.P("x"), jax.P("x", "y")),
    ],
    ids=["batch and heads", "rows", "positions"],
)
def test_a_mesh_gathers_nothing(mesh, query_spec, cache_spec):
    q, k, v = operands(6, 64)
    visible = np.broadcast_to(np.arange(64) <= 5 * np.arange(6)[:, None] - 1, (1, 1, 6, 64))
    placed = [jax.device_put(x, fp8.shardings(x, cache_spec)) for x in (k, v)]
    args = jax.device_put(q, query_spec), *placed
    function = functools.partial(attend, mask=visible)
    if mesh.explicit_axes and cache_spec == jax.P("x", "y"):
        with pytest.raises(Exception, match="Contracting dimensions are sharded"):
            function(*args)
        return
    with launches() as seen:
        assert_attention(jax.jit(function)(*args), q, k, v, visible=visible)
    assert seen["attention_stream"] + seen["attention_blocked"] == 4
    assert "all-gather" not in compiled(function, *args)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_lower_to_xla(platform):
    traced = jax.jit(functools.partial(attend, is_causal=True)).trace(*operands(3, 40))
    assert "jax_fp8_" not in traced.lower(lowering_platforms=(platform,)).as_text()
