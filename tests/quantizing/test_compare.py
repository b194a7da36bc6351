import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from tests.support import E4M3FN, compilations, dequantized, f64, launches, normal
from tests.support.models import TOKENS, D, X, in_fp8, weights
from tests.support.optional import import_or_skip

PARAMS = weights(quiet=(D, D), loud=(D, D), stack=(3, D, D))


def model(p, x):
    """The weights round alike, and differ in how much of the output they make."""
    deep = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])[0]
    return {"y": 0.01 * (x @ p["quiet"]) + 10 * (x @ p["loud"]) + deep, "count": jnp.int32(7)}


@pytest.fixture(scope="module")
def params8():
    return fp8.quantize_params(model, PARAMS, X)


def error_with(params):
    expected, actual = (f64(model(p, X)["y"]) for p in (PARAMS, dequantized(params)))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8", "tensorwise"])
def test_errors_are_those_at_the_outputs(recipe):
    params8 = fp8.quantize_params(model, PARAMS, X, recipe=recipe)
    with launches() as seen:
        result = fp8.compare(model, PARAMS, params8, X)
    assert any(name.startswith(("stream", "staged", "blocked")) for name in seen)
    assert result.error == pytest.approx(error_with(params8), rel=1e-3)
    assert [weight.path for weight in result.weights] == ["loud", "stack", "quiet"]
    for weight in result.weights:
        alone = PARAMS | {weight.path: params8[weight.path]}
        assert weight.error == pytest.approx(error_with(alone), rel=1e-2)
    lines = str(result).splitlines()
    assert lines[0] == f"relative L2 error {result.error:.3g} with 3 in FP8"
    assert lines[3].startswith("loud") and "<td>loud</td>" in result._repr_html_()


@pytest.mark.parametrize(
    "place", [np.asarray, jnp.asarray, lambda x: jax.device_put(x, jax.devices()[1])]
)
def test_two_programs_serve_any_number_of_weights(place):
    def chain(p, x):
        return functools.reduce(lambda x, i: jnp.tanh(x @ p[f"w{i}"]), range(len(p)), x)

    params = jax.tree.map(place, weights(**{f"w{i}": (D + i, D + i + 1) for i in range(15)}))
    params8 = fp8.quantize_params(chain, params, X)
    with compilations() as seen:
        result = fp8.compare(chain, params, params8, X)
    assert len(result.weights) == 15 and len(seen) == 2
    assert str(result).splitlines()[-1].startswith("3 more")


def test_a_metric_and_keyword_arguments(params8):
    def scaled(p, x, *, factor):
        return model(p, x)["y"] * factor

    def largest(wide, narrow):
        np.testing.assert_allclose(wide, scaled(PARAMS, X, factor=3), atol=1e-4)
        return jnp.abs(wide - narrow).max()

    result = fp8.compare(scaled, PARAMS, params8, X, metric=largest, factor=3)
    expected = np.abs(scaled(PARAMS, X, factor=3) - scaled(dequantized(params8), X, factor=3)).max()
    assert result.error == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("mask", [-jnp.inf, -1e4, -1e9])
def test_masked_logits_hide_no_error_and_a_nan_ranks_first(params8, mask):
    def masked(p, x):
        return model(p, x)["y"].at[:, 0].set(mask)

    assert 0.01 < fp8.compare(masked, PARAMS, params8, X).error < 0.05
    broken = params8 | {"quiet": fp8.quantize(PARAMS["quiet"].at[1, 1].set(jnp.nan))}
    result = fp8.compare(masked, PARAMS, broken, X)
    assert np.isnan(result.error) and result.weights[0].path == "quiet"


def attend(p, x, cache):
    """The queries and the keys share a large bias, which FP8 keys cannot bear."""
    bias = 30.0 * (jnp.arange(D) < 4)
    new = {"keys": x @ p["loud"] + bias, "values": x}
    cache = {name: lax.dynamic_update_slice(cache[name], new[name], (0, 0)) for name in cache}
    return jax.nn.softmax((x + bias) @ cache["keys"].T / 6) @ cache["values"], cache


def attend_in_a_loop(p, x, cache):
    def step(state):
        return state[0] + 1, *attend(p, x, state[2])

    return lax.while_loop(lambda state: state[0] < 2, step, (0, 0 * x, cache))[1:]


def in_numpy(w, rounded):
    def held(name, vectors):
        scale = np.abs(vectors).max(-1, keepdims=True) / 448
        return f64((vectors / scale).astype(E4M3FN)) * scale if name in rounded else vectors

    x, bias = f64(X), 30.0 * (np.arange(D) < 4)
    scores = (x + bias) @ held("keys", x @ f64(w) + bias).T / 6
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ held("values", x)


def empty_cache():
    wide = {name: jnp.zeros(X.shape) for name in ("keys", "values")}
    return fp8.quantize_cache(wide, None, dtype=E4M3FN)


@pytest.mark.parametrize("step", [attend, attend_in_a_loop])
def test_a_cache_has_its_cost_and_is_ranked(step):
    cache = empty_cache()
    params8 = fp8.quantize_params(step, PARAMS, X, cache)
    with compilations() as seen:
        result = fp8.compare(step, PARAMS, params8, X, cache)
    assert len(seen) == 2

    def expected(w, *rounded):
        exact = in_numpy(PARAMS["loud"], ())
        error = np.linalg.norm(in_numpy(w, rounded) - exact) / np.linalg.norm(exact)
        return pytest.approx(error, rel=0.01)

    assert result.error == expected(params8["loud"], "keys", "values") and result.error > 0.1
    assert [(each.path, each.error) for each in result.weights] == [
        ("cache keys", expected(PARAMS["loud"], "keys")),
        ("cache values", expected(PARAMS["loud"], "values")),
        ("loud", expected(params8["loud"])),
    ]
    alone = fp8.compare(step, PARAMS, PARAMS, X, cache)
    assert alone.error == expected(PARAMS["loud"], "keys", "values")


def test_max_error_names_a_cache_that_costs_too_much():
    with pytest.raises(ValueError, match="error of the FP8 cache alone is 0."):
        fp8.quantize_params(attend, PARAMS, X, empty_cache(), max_error=0.05)


# As in Pythia, the head's rows share one large vector, and so do its inputs.
LM = weights(table=(100, D), w=(D, D), head=(100, D))
LM["head"] += 10 * normal(5, (D,))


def language_model(p, tokens):
    return (10 * p["table"][tokens] @ p["w"] + normal(5, (D,))) @ p["head"].T


ENDINGS = {
    "logits": lambda logits: logits,
    "turned": lambda logits: logits.T,
    "log-probabilities": jax.nn.log_softmax,
    "masked": lambda logits: jnp.where(jnp.arange(100) < 90, logits, -jnp.inf),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_logits_are_judged_as_softmax_judges_them(ending):
    def model(p, tokens):
        return ENDINGS[ending](language_model(p, tokens))

    # With no offset, the head is ruined.
    head = fp8.quantize(LM["head"], block=(1, None))
    params8 = fp8.quantize_params(model, LM, TOKENS) | {"head": head}
    result = fp8.compare(model, LM, params8, TOKENS)
    kept = 90 if ending == "masked" else 100
    a, b = (f64(language_model(p, TOKENS))[:, :kept] for p in (LM, dequantized(params8)))
    assert np.linalg.norm(a - b) < 0.03 * np.linalg.norm(a)
    a, b = (x - x.mean(-1, keepdims=True) for x in (a, b))
    p, q = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (a, b))
    assert result.error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a), rel=1e-3)
    assert result.kl == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-2)
    assert result.top1 == (a.argmax(-1) == b.argmax(-1)).mean() < 1 and result.error > 0.2
    assert result.weights[0].path == "head" and result.weights[0].kl > 10 * result.weights[1].kl
    summary, _, headings, *_ = str(result).splitlines()
    assert f"KL {result.kl:.3g}, top-1 agreement" in summary and headings.endswith("top-1")


def test_probabilities_are_no_logits():
    def model(p, tokens):
        return jax.nn.softmax(language_model(p, tokens))

    assert fp8.compare(model, LM, fp8.quantize_params(model, LM, TOKENS), TOKENS).kl is None


def test_max_error_keeps_a_costly_head_wide():
    params8 = fp8.quantize_params(language_model, LM, TOKENS, where=lambda c: True)
    head, layer = fp8.compare(language_model, LM, params8, TOKENS).weights
    limit = (head.error + layer.error) / 2
    params8 = fp8.quantize_params(language_model, LM, TOKENS, where=lambda c: True, max_error=limit)
    assert head.path == "head" and in_fp8(params8) == {"w"}


def test_sharded(mesh):
    params = {"w": jax.device_put(PARAMS["loud"], jax.P(None, "x"))}
    layer = lambda p, x: x @ p["w"]  # noqa: E731
    result = fp8.compare(layer, params, fp8.quantize_params(layer, params, X), X)
    assert result.error == pytest.approx(result.weights[0].error, rel=1e-3) and result.error > 0.01


def test_a_modules_state_is_left_alone():
    nnx = import_or_skip("flax.nnx")

    class Counter(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(PARAMS["loud"]), nnx.Variable(jnp.ones(()))

        def __call__(self, x):
            self.calls[...] += 1
            return x @ self.w[...] * self.calls[...]

    wide = Counter()
    narrow = fp8.quantize_params(Counter.__call__, wide, X, calibration=[(X,)])
    assert fp8.compare(Counter.__call__, wide, narrow, X).error < 0.05
    assert wide.calls[...] == narrow.calls[...] == 1


def test_bad_comparisons(params8):
    with pytest.raises(ValueError, match="pass the wide first"):
        fp8.compare(model, params8, PARAMS, X)
    with pytest.raises(ValueError, match="same tree, but differ in extra"):
        fp8.compare(model, PARAMS, params8 | {"extra": X}, X)
    with pytest.raises(ValueError, match=r"loud is \(32, 32\) in params and \(3, 32\)"):
        fp8.compare(model, PARAMS, params8 | {"loud": params8["loud"][:3]}, X)
    with pytest.raises(ValueError, match="no floating output"):
        fp8.compare(lambda p, x: model(p, x)["y"].argmax(), PARAMS, params8, X)
    with pytest.raises(TypeError, match="must return one number"):
        fp8.compare(model, PARAMS, params8, X, metric=lambda a, b: a["y"] - b["y"])
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda x: fp8.compare(model, PARAMS, params8, x))(X)
    ref = jax.new_ref(jnp.ones(()))
    with pytest.raises(ValueError, match="jax.Ref from outside"):
        fp8.compare(lambda p, x: model(p, x * ref[...]), PARAMS, params8, X)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(1, set(PARAMS)), (0.01, {"stack", "quiet"}), (1e-4, {"quiet"}), (0, set())],
)
def test_max_error_keeps_the_costliest_wide(limit, expected):
    params8 = fp8.quantize_params(model, PARAMS, X, max_error=limit)
    assert in_fp8(params8) == expected
    assert fp8.compare(model, PARAMS, params8, X).error <= limit


def test_max_error_with_a_metric_and_calibration():
    def largest(a, b):
        return jnp.abs(a["y"] - b["y"]).max()

    options = {"max_error": 0.2, "error_metric": largest, "calibration": [(X,)]}
    params8 = fp8.quantize_params(model, PARAMS, X, **options)
    assert in_fp8(params8) == {"stack", "quiet"}
    assert fp8.compare(model, PARAMS, params8, X, metric=largest).error <= 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": -1}, "zero or more"),
        ({"max_error": float("nan")}, "must be finite"),
        ({"max_error": "1%"}, "must be a number"),
        ({"error_metric": max}, "max_error, which was not given"),
        ({"max_error": 0.5, "error_metric": lambda a, b: 1.0}, "wide model's own error is 1.0"),
    ],
)
def test_bad_limits(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp8.quantize_params(model, PARAMS, X, **options)
