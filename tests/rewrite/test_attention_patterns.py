"""`rewrite` finds attention as people write it, and leaves the rest right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import softmax

import jax_fp8 as fp8
from tests.support import BF16, F16, calls, dequantized, large_ops, launches, normal, random_fp8
from tests.support.optional import import_or_skip

B, T, S, K, G, D = 2, 96, 320, 2, 3, 4
SCORES = B * K * G * T * S
LOWEST = float(np.finfo(np.float32).min)


def operands(rows=T, value_depth=D):
    k = random_fp8(1, (B, S, K, D), (1, 1, 1, None))
    v = random_fp8(2, (B, S, K, value_depth), (1, 1, 1, None))
    return normal(0, (B, rows, K * G, D)), k, v, np.int32(200)


def check(function, *args, fused=1, tolerance=2e-5):
    expected = jax.block_until_ready(jax.jit(function)(*dequantized(args)))
    with launches() as seen:
        actual = jax.block_until_ready(jax.jit(fp8.rewrite(function, strict=True))(*args))
    assert seen["attention_stream"] + seen["attention_blocked"] == fused
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def handwritten(weigh):
    """`weigh` takes the scores, the rows' positions and the keys'."""

    def attention(q, k, v, start):
        k, v = jnp.repeat(k, G, 2), jnp.repeat(v, G, 2)
        t, s = start + jnp.arange(q.shape[1])[:, None], jnp.arange(S)
        return jnp.einsum("bnts,bsnd->btnd", weigh(jnp.einsum("btnd,bsnd->bnts", q, k), t, s), v)

    return attention


def padding(s):
    return (s < jnp.array([S, 250])[:, None])[:, None, None]


SINKS = 2 * normal(9, (K * G, 1, 1)) + 4


def joined(x, order=1):
    return jnp.concatenate([x, jnp.broadcast_to(SINKS, (*x.shape[:-1], 1))][::order], -1)


def first(a, b):
    return a


def with_sink(x, greater):
    top = greater(x.max(-1, keepdims=True), SINKS)
    powers = jnp.exp(x - top)
    return powers / (powers.sum(-1, keepdims=True) + jnp.exp(SINKS - top))


WEIGHINGS = {
    "no mask": lambda x, t, s: softmax(x / jnp.sqrt(D)),
    "where": lambda x, t, s: softmax(jnp.where(s <= t, x * D**-0.5, -jnp.inf)),
    "masked_fill": lambda x, t, s: softmax(jnp.where(s > t, -1e9, x) / 2),
    "a small fill": lambda x, t, s: softmax(jnp.where(s <= t, x, -3.0)),
    "tril": lambda x, t, s: softmax(jnp.where(jnp.tril(jnp.ones((T, S))) == 0, LOWEST, x)),
    "triu": lambda x, t, s: softmax(x + jnp.triu(jnp.full((T, S), -jnp.inf), 1)),
    "additive": lambda x, t, s: softmax(x + jnp.where(s <= t, 0, -1e9)),
    "one minus": lambda x, t, s: softmax(x + (1.0 - (s <= t).astype(x.dtype)) * -1e4),
    "subtracted": lambda x, t, s: softmax(x - 1e10 * (s > t)),
    "two additive": lambda x, t, s: softmax(
        x + (jnp.where(s <= t, 0, -1e9) + jnp.where(padding(s), 0, -1e9))
    ),
    "where, then bias": lambda x, t, s: softmax(
        jnp.where(s <= t, x, LOWEST) + jnp.where(padding(s), 0, LOWEST)
    ),
    "window and sinks": lambda x, t, s: softmax(
        jnp.where((s <= t) & ((t - s < 50) | (s < 4)), x, -1e30)
    ),
    "band": lambda x, t, s: softmax(jnp.where(jnp.abs(t - s) <= 9, x, -1e30)),
    "chunks": lambda x, t, s: softmax(jnp.where(t // 32 == s // 32, x, -1e30)),
    "wraps around": lambda x, t, s: softmax(jnp.where(t - s + (2**31 - 9) > 0, x, -1e30)),
    "soft cap": lambda x, t, s: softmax(jnp.where(s <= t, jnp.tanh(x / 3) * 3, -2e38)),
    "a clip": lambda x, t, s: softmax(jnp.where(s <= t, jnp.clip(x, -1.5, 2), -1e30)),
    "a clamp after the mask": lambda x, t, s: softmax(
        lax.clamp(-3.0, jnp.where(s <= t, x, -1e9), 1.0)
    ),
    "masked twice": lambda x, t, s: jnp.where(m := s < t - 210, softmax(jnp.where(m, x, -1e9)), 0),
    "penalized, then multiplied": lambda x, t, s: (
        (m := s < t - 210) * softmax(x + (1.0 - m) * -1e9)
    ),
    "NaN times zero": lambda x, t, s: (m := s < t - 210) * softmax(jnp.where(m, x, -jnp.inf)),
    "a sink last": lambda x, t, s: softmax(joined(jnp.where(s < t - 210, x, -jnp.inf)))[..., :-1],
    "a sink first": lambda x, t, s: softmax(joined(jnp.where(s <= t, x, -1e9), -1))[..., 1:],
    "a sink, shifted twice": lambda x, t, s: softmax(
        (y := joined(x + jnp.where(s < t - 210, 0, LOWEST))) - y.max(-1, keepdims=True)
    )[..., :-1],
    "a sink in the sum": lambda x, t, s: with_sink(
        jnp.where(s < t - 210, x, -jnp.inf), jnp.maximum
    ),
    "a sink outside the maximum": lambda x, t, s: with_sink(jnp.where(s <= t, x, -1e9), first),
    "a traced temperature": lambda x, t, s: softmax(x / (t[0, 0] / 100)),
    "a scale for each head": lambda x, t, s: softmax(x * jnp.arange(-2.0, 4)[:, None, None]),
    "alibi": lambda x, t, s: softmax(x + jnp.arange(6.0)[:, None, None] / 64 * (s - S)),
    "softmax's own where": lambda x, t, s: softmax(x, where=s < t - 210),
    "rows with no key": lambda x, t, s: softmax(jnp.where(s < t - 210, x, -1e9)),
    "rows of NaN": lambda x, t, s: softmax(jnp.where(s < t - 210, x, -jnp.inf)),
    "rows that are only penalized": lambda x, t, s: softmax(x + jnp.where(s < t - 210, 0, LOWEST)),
    "shifted twice": lambda x, t, s: softmax(x - x.max(-1, keepdims=True)),
    "by hand": lambda x, t, s: (
        (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)
    ),
}


@pytest.mark.parametrize("name", WEIGHINGS)
def test_scores_as_people_write_them(name):
    function, args = handwritten(WEIGHINGS[name]), operands()
    check(function, *args)
    assert not large_ops(fp8.rewrite(function), *args, size=T * S)


@pytest.mark.parametrize("name", ["where", "additive", "soft cap", "softmax's own where"])
def test_one_row_reads_no_masked_key(name):
    q, k, v, _ = operands(rows=1)
    function, hidden = handwritten(WEIGHINGS[name]), np.arange(S)[:, None, None] > 230
    spoilt = [fp8.Fp8Array(x.data, np.where(hidden, np.nan, x.scale), x.block) for x in (k, v)]
    actual = jax.jit(fp8.rewrite(function))(q, *spoilt, 230)
    np.testing.assert_allclose(actual, function(*dequantized((q, k, v)), 230), atol=2e-5)


NOT_ATTENTION = {
    "over the rows": lambda x, t, s: softmax(x, -2),
    "over two axes": lambda x, t, s: softmax(x, (-1, -3)),
    "another maximum": lambda x, t, s: (
        (e := jnp.exp(x - (x / 2).max(-1, keepdims=True))) / (1 + e.sum(-1, keepdims=True))
    ),
    "another sum": lambda x, t, s: (
        jnp.exp(x - x.max(-1, keepdims=True)) / jnp.exp(x).sum(-1, keepdims=True)
    ),
    "another row's sum": lambda x, t, s: (
        (e := jnp.exp(x - x.max(-1, keepdims=True)))
        / e.sum(-1, keepdims=True).reshape(B, T, K * G, 1).swapaxes(1, 2)
    ),
    "the wrong end cut off": lambda x, t, s: softmax(joined(x))[..., 1:],
    "a sink that is not shifted": lambda x, t, s: (
        (e := jnp.exp(x - x.max(-1, keepdims=True))) / (e.sum(-1, keepdims=True) + jnp.exp(SINKS))
    ),
    "masked weakly, and again": lambda x, t, s: jnp.where(
        s <= t, softmax(jnp.where(s <= t, x, -3)), 0
    ),
    "a limit for each key": lambda x, t, s: softmax(jnp.minimum(x, s / S)),
    "masked afterwards": lambda x, t, s: jnp.where(s <= t, softmax(x), 0),
    "masked differently afterwards": lambda x, t, s: jnp.where(
        s < t, softmax(jnp.where(s <= t, x, -jnp.inf)), 0
    ),
    "emptied by another mask": lambda x, t, s: softmax(
        x + jnp.where(s < 5, 0, -jnp.inf), where=s > t
    ),
    "negated after the mask": lambda x, t, s: softmax(-2 * jnp.where(s <= t, x, 1e9)),
    "a scale for each key": lambda x, t, s: softmax(x * (s % 3)),
    "a bias from the scores": lambda x, t, s: softmax(x + jnp.sin(x)),
}


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_lookalikes_stay_right(name):
    check(handwritten(NOT_ATTENTION[name]), *operands(), fused=0, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["plain", "masked powers", "a sink"])
def test_a_division_after_the_second_product(kind):
    def function(q, k, v, start):
        mask = jnp.arange(S) < start - 210 + jnp.arange(T)[:, None]
        scores = jnp.where(mask, jnp.einsum("btnd,bsnd->bnts", q, jnp.repeat(k, G, 2)), -1e30)
        top = scores.max(-1, keepdims=True)
        top = jnp.maximum(top, SINKS) if kind == "a sink" else top
        powers = jnp.exp(scores - top)
        powers = jnp.where(mask, powers, 0) if kind == "masked powers" else powers
        total = powers.sum(-1, keepdims=True)
        total = total + jnp.exp(SINKS - top) if kind == "a sink" else total
        return jnp.einsum("bnts,bsnd->btnd", powers, jnp.repeat(v, G, 2)) / total.swapaxes(1, 2)

    check(function, *operands())
    assert not large_ops(fp8.rewrite(function), *operands(), size=T * S)


@pytest.mark.parametrize("part", [slice(8), slice(3, 12)], ids=str)
def test_values_that_are_a_slice_of_the_keys(part):
    def latent(q, rows):
        return jnp.einsum(
            "bns,bsd->bnd", softmax(jnp.einsum("bnd,bsd->bns", q, rows)), rows[..., part]
        )

    rows = fp8.quantize(5 + normal(1, (B, S, 12)), block=(1, None), offset=jnp.full(12, 5.0))
    args = normal(0, (B, 3, 12)), rows
    check(latent, *args)
    assert not large_ops(fp8.rewrite(latent), *args, size=B * S * 4)


@pytest.mark.parametrize(
    ("weigh", "reason"),
    [
        (lambda x, t, s: softmax(jnp.sin(x)), "`sin` at test_attention_patterns.py"),
        (lambda x, t, s: softmax(x) ** 2, "`integer_pow` at test_attention_patterns.py"),
        (NOT_ATTENTION["a scale for each key"], "`mul` at"),
        (NOT_ATTENTION["masked afterwards"], "`select_n` at"),
        (NOT_ATTENTION["another sum"], "`div` at"),
        (lambda x, t, s: (jax.debug.callback(id, x), softmax(x))[1], "have another user"),
    ],
)
def test_attention_that_is_not_fused_is_named(weigh, reason):
    q, k, v, start = operands()
    args = q, *fp8.quantize_cache(dequantized((k, v)), None), start
    report = fp8.explain(handwritten(weigh))(*args)
    assert len(report.unfused_attention) == 1 and reason in report.unfused_attention[0].reason
    text = " ".join(repr(report).split())
    assert "2 of 2 dots fused, but not all attention" in text and reason in text
    with pytest.raises(fp8.RewriteError, match=f"attention at .*patterns.py.* not fused.*{reason}"):
        fp8.rewrite(handwritten(weigh), strict=True)(*args)
    assert not fp8.explain(handwritten(WEIGHINGS["where"]))(*args).unfused_attention


def grouped(q, k, v, start):
    """The softmax sees the heads as one axis, and the dots as two."""
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(B, T, K, G, D), k).reshape(B, K * G, T, S)
    bias = normal(5, (K * G, T, S))
    weights = softmax(scores + bias).reshape(B, K, G, T, S)
    return jnp.einsum("bkgts,bskd->btkgd", weights, v)


def with_matmul(q, k, v, start):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (jnp.broadcast_to(x[:, :, None], (B, K, G, S, x.shape[-1])) for x in (k, v))
    k, v = (x.reshape(B, K * G, S, -1) for x in (k, v))
    return softmax(q @ k.swapaxes(-1, -2)) @ v


def tiled(q, k, v, start):
    k, v = (jnp.tile(x, (1, 1, G, 1)) for x in (k, v))
    return jnp.einsum("bnts,bsnd->btnd", softmax(jnp.einsum("btnd,bsnd->bnts", q, k)), v)


def keys_first(q, k, v, start):
    scores = jnp.einsum("sd,tnd->snt", k[0, :, 0], q[0])
    return lax.dot_general(v[0, :, 0], softmax(scores, 0), (((0,), (0,)), ((), ())))


def rows_and_heads_merged(q, k, v, start):
    rows = q.reshape(B, T, K, G, D).transpose(0, 2, 3, 1, 4).reshape(B, K, G * T, D)
    scores = jnp.einsum("bkrd,bskd->bkrs", rows, k).reshape(B, K, G, T, S)
    weights = softmax(jnp.where(jnp.tri(T, S, dtype=bool), scores, -1e30))
    return jnp.einsum("bkrs,bskd->bkrd", weights.reshape(B, K, G * T, S), v)


@pytest.mark.parametrize(
    "function", [grouped, with_matmul, tiled, keys_first, rows_and_heads_merged]
)
def test_heads_repeated_or_reshaped(function):
    args = operands(value_depth=7)
    check(function, *args)
    assert not large_ops(fp8.rewrite(function), *args, size=SCORES // 2 + 1)


@pytest.mark.parametrize("function", [jax.nn.dot_product_attention, fp8.dot_product_attention])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": 30},
        {"query_seq_lengths": np.int32([5, T]), "key_value_seq_lengths": np.int32([S, 9])},
        {"bias": normal(4, (K * G, 1, S)), "mask": normal(5, (B, 1, 1, S)) > 0},
    ],
    ids=["causal window", "lengths", "bias and mask"],
)
def test_jaxs_own_and_ours(function, options):
    function, args = functools.partial(function, **options), operands()[:3]
    check(function, *args)
    assert not large_ops(fp8.rewrite(function), *args, size=T * S)
    report = fp8.explain(function)(*args)
    assert [(dot.fused, dot.formats[1]) for dot in report.dots] == [(True, "e4m3fn")] * 2
    assert report.dots[0].kernel.endswith("attention_blocked")
    assert report.dots[0].epilogue[-1] == "softmax"


def test_bf16():
    q, k, v, _ = operands()
    args = q.astype(BF16), k.astype(BF16), v.astype(BF16)
    function = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    actual = jax.jit(fp8.rewrite(function, strict=True))(*args)
    exact = function(args[0].astype(np.float32), k.dequantize(), v.dequantize())
    # The model rounds each weight to bf16, and then the result.
    size = function(args[0].astype(np.float32), k.dequantize(), jnp.abs(v.dequantize()))
    assert (np.abs(np.float32(actual) - exact) <= 2**-8 * (np.abs(exact) + size) + 1e-5).all()
    assert calls(fp8.rewrite(function), *args, target="attention") == 1


def test_an_added_mask_in_f16_swallows_the_scores_of_a_row_with_no_key():
    q, k, v, _ = operands(rows=2)
    function = handwritten(lambda x, t, s: softmax(x / 8 + jnp.where(s < 0, 0, np.float16(-65504))))
    check(function, q.astype(F16), k.astype(F16), v.astype(F16), 0, tolerance=2**-10)


def test_constrained_scores(mesh):
    def weigh(x, t, s):
        return softmax(x if mesh.explicit_axes else lax.with_sharding_constraint(x, jax.P("x")))

    q, k, v, start = operands()
    args = *jax.device_put((q, k, v), jax.P("x")), start
    function = handwritten(weigh)
    assert calls(fp8.rewrite(function), *args, target="attention") == 1
    expected = jax.jit(function)(*dequantized(args))
    np.testing.assert_allclose(jax.jit(fp8.rewrite(function))(*args), expected, atol=2e-5)


def test_flax():
    nn = import_or_skip("flax.linen")
    module, x = nn.MultiHeadDotProductAttention(4), normal(0, (2, 200, 32))

    def function(params, x):
        present = jnp.arange(200) < jnp.array([200, 150])[:, None]
        padded = nn.make_attention_mask(present, present)
        return module.apply(params, x, mask=nn.combine_masks(nn.make_causal_mask(present), padded))

    params = fp8.quantize_params(function, module.init(jax.random.key(0), x), x)
    check(function, params, x)
    assert not large_ops(fp8.rewrite(function), params, x, size=200 * 200)


def test_equinox():
    eqx = import_or_skip("equinox")
    module, x = eqx.nn.MultiheadAttention(4, 32, key=jax.random.key(0)), normal(0, (200, 32))
    arrays, static = eqx.partition(module, eqx.is_array)

    def function(arrays, x):
        return eqx.combine(arrays, static)(x, x, x, mask=jnp.tri(200, dtype=bool))

    check(function, fp8.quantize_params(function, arrays, x), x)


@pytest.mark.parametrize("returned", ["scores", "weights", "entropy"])
def test_weights_with_another_user_stay_right(returned):
    def function(q, k, v, start):
        seen = {}

        def weigh(x, t, s):
            seen.update(scores=x, weights=softmax(x))
            seen["entropy"] = -(seen["weights"] * jnp.log(seen["weights"] + 1e-9)).sum(-1)
            return seen["weights"]

        return handwritten(weigh)(q, k, v, start), seen[returned]

    check(function, *operands(), fused=0)


def test_wide_attention_is_fused_only_beside_fp8_dots():
    q, k, v, start = dequantized(operands())
    attention, weight = handwritten(WEIGHINGS["where"]), random_fp8(3, (D, D))
    check(lambda q, w: attention(q @ w, k, v, start), q, weight)
    check(lambda q, w: (attention(q, k, v, start), w + 1), q, weight, fused=0)


def test_autocast_keeps_the_dots_that_it_is_told_to_quantize():
    function, args = handwritten(WEIGHINGS["where"]), dequantized(operands())
    report = fp8.explain(function, "rowwise", where=lambda dot: True, mix_tokens=True)(*args)
    assert [dot.formats for dot in report.dots] == [("e4m3fn", "e4m3fn")] * 2


def test_an_algorithm_that_rounds_is_honoured():
    q, k, v, _ = operands()

    def function(q, k, v):
        precision = lax.DotAlgorithmPreset.BF16_BF16_F32
        return softmax(jnp.matmul(q[0, :, 0], k[0, :, 0].T, precision=precision)) @ v[0, :, 0]

    assert calls(fp8.rewrite(function), q, k, v, target="attention") == 0


def test_gradients_and_vmap():
    q, k, v, _ = operands(rows=3)
    function = handwritten(WEIGHINGS["soft cap"])

    def loss(q, k, v):
        by_example = jax.vmap(function, (0, None, None, 0))
        return jnp.sin(by_example(jnp.stack([q, -q]), k, v, jnp.array([5, 200]))).sum()

    check(loss, q, k, v, tolerance=1e-4)
    expected = jax.grad(loss)(*dequantized((q, k, v)))
    np.testing.assert_allclose(jax.grad(fp8.rewrite(loss))(q, k, v), expected, atol=1e-4)
