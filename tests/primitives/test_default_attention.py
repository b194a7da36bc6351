"""Attention as accelerators run it, in XLA and on cuDNN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from jax_fp8._src.cuda_tuning.attention_trial import ManyRows
from jax_fp8._src.native import cuda
from jax_fp8._src.primitives import cudnn_attention
from tests.support import BF16, F32, assert_within, f64, normal, random_fp8
from tests.support.lowerings import DEVICES, is_at_hand

pytestmark = pytest.mark.on_gpu


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads", [2, 6, 40], ids=["plain", "grouped", "large groups"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_decoding_step_on_an_fp8_cache(run_as, device, heads, dtype):
    def step(cache, q, new, position):
        cache = cache.at[np.arange(2), position].set(new)
        visible = np.arange(50) <= position[:, None, None, None]
        return jax.nn.dot_product_attention(q, cache, cache, mask=visible), cache

    cache, new = (
        fp8.quantize_cache(normal(0, (2, 50, 2, 32), dtype), None, dtype=jnp.float8_e4m3fn),
        normal(1, (2, 2, 32), dtype),
    )
    q, position = normal(2, (2, 1, heads, 32), dtype), np.array([49, 7])
    (y, written), _ = run_as(device, fp8.rewrite(step, strict=True), cache, q, new, position)
    held = np.asarray(written.dequantize(F32))
    assert_within(held[np.arange(2), position], f64(new), 2**-4 * np.abs(f64(new)) + 2**-14)
    expected, _ = step(jnp.asarray(held), q.astype(F32), held[np.arange(2), position], position)
    # In bf16 the weights and the result are each rounded once. A GPU's dot takes f32 as TF32.
    in_f32 = 2**-8 if is_at_hand(device) and heads == 40 else 2**-20
    assert_within(y, expected, (2**-7 if dtype == BF16 else in_f32) * np.abs(held).max())


def beside_fp8(attention):
    """`rewrite` touches attention only in a function that has FP8 products."""
    weight = random_fp8(0, (8, 8))
    return fp8.rewrite(lambda *args: (attention(*args), np.ones((1, 8), F32) @ weight))


@pytest.mark.parametrize(("written", "second_weight"), [(BF16, 0.5), (F32, 1 / (1 + np.exp(-1)))])
def test_scores_are_as_narrow_as_the_model_wrote_them(run_as, written, second_weight):
    """The scores are 512 and 513, which bf16 cannot tell apart."""
    q, k = np.ones((4, 2), BF16), np.array([[512, 0], [512, 1]], BF16)

    def attention(q, k, v):
        scores = jnp.dot(q, k.T, preferred_element_type=written).astype(F32)
        return jax.nn.softmax(scores).astype(BF16) @ v

    (y, _), _ = run_as("H100", beside_fp8(attention), q, k, np.array([[0, 0], [1, 1]], BF16))
    assert_within(y, np.full((4, 2), second_weight), 2**-8)


@pytest.fixture
def on_cudnn(run_as, monkeypatch):
    """Gives a result, and how many calls cuDNN got. Without a GPU, JAX's own stands in for it."""
    attend, calls = jax.nn.dot_product_attention, []

    def counted(query, key, value, bias=None, *args, implementation=None, **options):
        if implementation == "cudnn":
            assert {x.dtype for x in (query, key, value, bias) if x is not None} == {BF16}
            assert bias is None or bias.shape[2:] == (query.shape[1], key.shape[1])
            calls.append(query.shape)
        implementation = implementation if is_at_hand("H100") else None
        return attend(query, key, value, bias, *args, implementation=implementation, **options)

    def run(function, *args):
        monkeypatch.setenv("JAX_FP8_CUDA", "cudnn")
        result, _ = run_as("H100", function, *args)
        return result, len(calls)

    monkeypatch.setattr(jax.nn, "dot_product_attention", counted)
    return run


SHAPE = BATCH, TOKENS, HEADS, DEPTH = 2, 264, 4, 16
LENGTHS = np.array([TOKENS, 100])[:, None, None, None]
POSITIONS = np.arange(TOKENS)
CAUSAL = np.tril(np.ones((TOKENS, TOKENS), bool))
# What each does to [batch, head, row, position], and whether cuDNN can take that.
STEPS = {
    "nothing": (lambda s: s, True),
    "causal": (lambda s: jnp.where(CAUSAL, s * 0.25, -jnp.inf), True),
    "masked before its factor": (lambda s: jnp.where(CAUSAL, s, -1e9) * 0.25, True),
    "padded on the right": (lambda s: jnp.where(LENGTHS > POSITIONS, s / 4, -1e30), True),
    "rows that see no key": (
        lambda s: jnp.where(CAUSAL & (TOKENS - LENGTHS <= POSITIONS), s / 4, -1e30),
        True,
    ),
    "an added mask": (lambda s: s / 4 + np.where(CAUSAL, 0, -1e9).astype(BF16), True),
    "a bias for each head": (lambda s: s / 4 + normal(9, (1, HEADS, 1, TOKENS), BF16), True),
    "an f32 bias": (lambda s: s / 4 + normal(9, (1, HEADS, 1, TOKENS)), False),
    "a weak mask": (lambda s: jnp.where(CAUSAL, s / 4, -3.0), False),
    "a cap": (lambda s: jnp.tanh(s / 8) * 2, False),
}


def attention_with(steps, q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=F32)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(steps(scores)).astype(v.dtype), v)


def check(result, steps, q, k, v):
    """The weights and the result are each rounded to bf16 once."""
    with jax.default_matmul_precision("highest"):
        expected, size = (
            attention_with(steps, *(x.astype(F32) for x in (q, k, values)))
            for values in (v, abs(v))
        )
    assert_within(result, expected, 2**-7 * f64(size))


@pytest.mark.parametrize("name", STEPS)
def test_cudnn_takes_the_steps_that_it_can(on_cudnn, name):
    (steps, is_taken), vectors = STEPS[name], [normal(i, SHAPE, BF16) for i in range(3)]
    (y, _), calls = on_cudnn(beside_fp8(lambda *args: attention_with(steps, *args)), *vectors)
    assert calls == is_taken
    check(y, steps, *vectors)


def test_a_nan_in_a_key_that_no_row_sees_stays_hidden(on_cudnn):
    steps, (q, k, v) = STEPS["padded on the right"][0], [normal(i, SHAPE, BF16) for i in range(3)]
    k[1, 100:] = np.nan
    (y, _), calls = on_cudnn(beside_fp8(lambda *args: attention_with(steps, *args)), q, k, v)
    assert calls == 1 and np.isfinite(f64(y)).all()
    check(y, steps, q, k, v)


def test_cudnn_takes_groups_of_heads_on_an_fp8_cache(on_cudnn):
    """Scales are powers of two, so that widening the cache rounds nothing."""
    q = normal(0, SHAPE, BF16)
    k, v = (
        random_fp8(
            i, (BATCH, TOKENS, 2, DEPTH), (1, 1, 1, None), scale_dtype="float8_e8m0fnu", wide=BF16
        )
        for i in (1, 2)
    )
    y, calls = on_cudnn(lambda *args: fp8.dot_product_attention(*args, is_causal=True), q, k, v)
    assert calls == 1
    check(y, STEPS["causal"][0], q, *(f64(x).repeat(2, 2) for x in (k, v)))


def test_cudnn_waits_for_a_verdict(run_as, monkeypatch):
    op, args = ManyRows().cases()[0]
    monkeypatch.setenv("JAX_FP8_CUDA", "auto")
    for winners, kernel in (set(), None), ({cudnn_attention.SHAPE_CLASS}, "cudnn attention"):
        monkeypatch.setattr(cuda, "winners", winners.copy)
        assert op.kernel("cuda", args) == kernel


@pytest.mark.slow
@pytest.mark.parametrize("number", range(3))
def test_the_trial_of_cudnn_is_exact_and_sees_a_lost_mask(on_cudnn, number):
    trial = ManyRows(1024)
    case = trial.cases()[number]
    args = trial.fill(case, "codes")
    (result,), calls = on_cudnn(case.op.bind, args)
    assert calls == 1
    np.testing.assert_array_equal(f64(result), f64(trial.expected(case, args)[0]))
    unmasked = args._replace(masks=tuple(map(np.ones_like, args.masks)))
    assert np.array_equal(result, trial.expected(case, unmasked)[0]) == (not args.masks)
