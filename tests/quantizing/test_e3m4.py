"""The recipe "e3m4", heads around their mean row, and what refuses that format."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import E3M4, E4M3FN, F32, f64, normal, run_on_kernels

WIDTH, VOCABULARY = 32, 256
TOKENS = np.arange(0, VOCABULARY, 2)


def model(params, tokens, precision=None):
    x = params["table"][tokens]
    x += jax.nn.relu(x @ params["up"]) @ params["down"]
    x = jax.nn.standardize(x)
    return jnp.dot(x, params.get("head", params["table"]).T, precision=precision)


def parameters(is_tied=False):
    """The head's rows share a vector that is thirty times their spread."""
    head = 0.2 * normal(0, (VOCABULARY, WIDTH)) + 6 * normal(1, WIDTH)
    layers = {"up": normal(2, (WIDTH, 64)) / 32, "down": normal(3, (64, WIDTH)) / 32}
    return layers | ({"table": head} if is_tied else {"table": normal(4, head.shape), "head": head})


def kl(params, params8):
    logits = model(params, TOKENS), run_on_kernels(fp8.rewrite(model, strict=True), params8, TOKENS)
    exact, actual = map(jax.nn.log_softmax, logits)
    return (jnp.exp(exact) * (exact - actual)).sum(-1).mean()


@pytest.mark.parametrize("is_tied", [False, True])
def test_it_takes_a_head_around_its_mean_row(is_tied):
    params, name = parameters(is_tied), "table" if is_tied else "head"
    params8 = fp8.quantize_params(model, params, TOKENS, recipe="e3m4")
    assert {x for x in params8 if isinstance(params8[x], fp8.Fp8Array)} == {"up", "down", name}
    assert params8["up"].data.dtype == params8[name].data.dtype == E3M4
    assert params8["up"].offset is None and params8[name].block == (1, None)
    np.testing.assert_allclose(params8[name].offset[0], params[name].mean(0), rtol=1e-5)
    bare = params8 | {name: fp8.quantize(params[name], E3M4, block=(1, None))}
    assert kl(params, params8) < 5e-4 and kl(params, bare) > 2e-2
    assert fp8.compare(model, params, params8, TOKENS).weights[0].kl < 5e-4
    abstract = fp8.quantize_params(model, jax.eval_shape(lambda: params), TOKENS, recipe="e3m4")
    assert abstract[name].offset.shape == (1, WIDTH)


def test_where_takes_a_head_around_its_mean_under_any_recipe():
    params8 = fp8.quantize_params(model, parameters(), TOKENS, where=lambda _: True)
    assert params8["head"].data.dtype == E4M3FN and kl(parameters(), params8) < 2e-3


def test_where_is_told_this_recipes_default():
    defaults = {}

    def where(candidate):
        defaults[candidate.path] = candidate.default

    fp8.quantize_params(model, parameters(), TOKENS, recipe="e3m4", where=where)
    assert defaults == {"up": True, "down": True, "head": True}


def test_a_head_that_asks_for_precision_stays_wide():
    params8 = fp8.quantize_params(model, parameters(), TOKENS, recipe="e3m4", precision="highest")
    assert isinstance(params8["up"], fp8.Fp8Array) and isinstance(params8["head"], np.ndarray)


def test_a_row_that_is_not_finite_spoils_no_other():
    params = parameters()
    params["head"][7, 3] = np.nan
    head = fp8.quantize_params(model, params, TOKENS, recipe="e3m4")["head"]
    assert np.flatnonzero(np.isnan(f64(head)).any(1)).tolist() == [7]


def test_a_spec_gives_other_blocks():
    params8 = fp8.quantize_params(model, parameters(), TOKENS, recipe=fp8.Spec(E3M4, (1, 16)))
    assert params8["head"].block == (1, 16) and kl(parameters(), params8) < 5e-4


def test_calibration_keeps_the_offset_and_lowers_the_error():
    params, batches = parameters(), [(np.arange(VOCABULARY),)] * 2
    nearest = fp8.quantize_params(model, params, TOKENS, recipe="e3m4")
    calibrated = fp8.quantize_params(model, params, TOKENS, recipe="e3m4", calibration=batches)
    np.testing.assert_array_equal(calibrated["head"].offset, nearest["head"].offset)
    assert kl(params, calibrated) < 0.9 * kl(params, nearest)


def test_training_refuses_it():
    x, rows = np.ones((8, 8), F32), fp8.Spec(block=(1, None))
    for refused in (
        lambda: fp8.autocast(model, "e3m4"),
        lambda: fp8.dot(x, x, recipe="e3m4"),
        lambda: fp8.Recipe(rows, fp8.Spec(E3M4), rows),
    ):
        with pytest.raises(ValueError, match=r'e3m4.*Use "rowwise"'):
            refused()


def test_an_export_refuses_it_and_writes_a_head_wide(tmp_path):
    w, options = normal(0, (128, 128)), {"format": "compressed-tensors"}
    options["config"] = {"model_type": "llama", "dtype": "float32"}
    head = fp8.quantize(w, block=(1, None), offset=w.mean(0))
    tree = {"model.layers.0.mlp.down_proj.weight": fp8.quantize(w), "lm_head.weight": head}
    fp8.save(tmp_path / "model", tree, **options)
    loaded = fp8.load(tmp_path / "model")["lm_head.weight"]
    assert isinstance(loaded, jax.Array) and np.array_equal(loaded, head.dequantize())
    tree["model.layers.0.mlp.down_proj.weight"] = fp8.quantize(w, E3M4)
    with pytest.raises(ValueError, match=r'down_proj.*e3m4.*recipe="rowwise"'):
        fp8.save(tmp_path / "other", tree, **options)


def test_a_gpu_runs_it_on_the_default_lowering():
    params8 = fp8.quantize_params(model, parameters(), TOKENS, recipe="e3m4")
    report = str(fp8.explain(model, device="H100")(params8, TOKENS))
    assert "3 of 3 dots fused" in report and "e3m4" in report
