import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from tests.accuracy.models import D, X, in_fp8, weights
from tests.optional import import_or_skip
from tests.support import compilations, dequantized, f64, launches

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


def test_with_a_cache():
    def step(p, x, cache):
        cache = lax.dynamic_update_slice(cache, x @ p["loud"], (0, 0))
        return jax.nn.softmax(x @ cache.T) @ cache, cache

    cache = fp8.quantize_cache(jnp.zeros((32, D)))
    result = fp8.compare(step, PARAMS, fp8.quantize_params(step, PARAMS, X, cache), X, cache)
    assert result.error == pytest.approx(result.weights[0].error, rel=0.05) and result.error > 0.01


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
