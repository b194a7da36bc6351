"""What `explain` says of a whole function."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_fp8 as fp8
from tests.support import models
from tests.support.models import LORA, MIXTURE, TIED, TOKENS, D, H, T, X, tied, weights


def explained(model, params, *args):
    return fp8.explain(model)(fp8.quantize_params(model, params, *args), *args)


def reasons(report):
    return {weight.path: weight.reason for weight in report.weights}


def softmax_mixture(p, x):
    """It has the steps of attention."""
    scores = x @ p["a"]
    gates = jax.nn.softmax(jnp.where(scores < lax.top_k(scores, 2)[0][:, 1:], -jnp.inf, scores))
    return jnp.einsum("te,eth->th", gates, jnp.einsum("td,edh->eth", x, p["b"]))


def test_a_merged_adapters_dot_gives_the_bases_reason():
    assert "`add` at" in explained(models.merged_lora, LORA, X).dots[1].reason


def test_a_batch_in_a_dict_is_no_weight():
    def model(p, batch):
        return jax.vmap(lambda x: p["v"] @ jnp.tanh(p["w"] @ x))(batch["x"])

    assert reasons(fp8.explain(model)(TIED, {"x": X})).keys() == {"v", "w"}


def test_totals_come_first():
    report = explained(tied, TIED, TOKENS)
    layers, table = 2 * (D * D + 4 * D), 100 * D * 4
    assert report.weight_bytes == layers + table
    assert (report.parameters, report.fp8_share) == (D * (2 * D + 100), 2 * D / (2 * D + 100))
    assert report.multiply_adds == T * D * (2 * D + 100)
    assert report.kernel_share == 2 * D / (2 * D + 100)
    assert str(report).splitlines()[:3] == [
        "39.0% of 5.25k parameters are in FP8",
        "39.0% of 84k multiply-adds are on the kernels",
        "2 of 3 dots fused",
    ]
    assert "tied table" in reasons(report)["table"] and "tied table" in report.dots[2].reason


def test_under_a_recipe_the_advice_suits_training():
    def only_w(dot):
        return dot.path == "w"

    report = fp8.explain(tied, "rowwise", where=only_w)(TIED, TOKENS)
    assert report.fp8_share == D / (2 * D + 100)
    assert "the recipe takes none of its dots" in reasons(report)["v"]
    assert "quantize_params" not in str(report)


def test_loops_count_by_their_length():
    def model(p, x):
        def layer(x, w):
            return lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), x), None

        x = lax.scan(layer, x, p["layers"])[0]
        return lax.while_loop(lambda x: x.sum() > 99, lambda x: x @ p["w"], x)

    report = explained(model, weights(layers=(5, D, D), w=(D, D)), X)
    assert [dot.multiply_adds for dot in report.dots] == [15 * T * D * D, T * D * D]
    assert "each while loop as one step" in " ".join(str(report).split())


def test_a_shard_counts_once_for_each_device():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    model = jax.shard_map(
        lambda p, x: x @ p["w"], mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x")
    )
    assert explained(model, weights(w=(D, H)), X).multiply_adds == T * D * H


def test_convolutions_are_counted():
    def model(p, images):
        features = lax.conv(images, p["filter"], (1, 1), "SAME")
        return jnp.fft.fft(features.mean((2, 3)) @ p["head"])

    report = explained(model, weights(filter=(D, 3, 3, 3), head=(D, 10)), jnp.ones((1, 3, 64, 64)))
    assert [dot.fused for dot in report.dots] == [True]
    steps = [(step.primitive, step.multiply_adds) for step in report.heavy_steps]
    assert steps == [("conv_general_dilated", 64 * 64 * D * 27), ("fft", None)]
    assert "<0.1% of 3.54M multiply-adds" in str(report) and "conv_general_dilated" in str(report)
    assert "convolution" in reasons(report)["filter"]


@pytest.mark.parametrize(
    ("model", "params", "expected"),
    [
        (models.dense_mixture, MIXTURE, {"a": "router", "b": ""}),
        (models.gathered_mixture, MIXTURE, {"a": "router", "b": ""}),
        (softmax_mixture, MIXTURE, {"a": "router", "b": ""}),
        (models.separate_lora, LORA, {"w": "", "a": "adapter", "b": "adapter"}),
        (models.merged_lora, LORA, {"w": "`add` at models.py", "a": "adapter", "b": "adapter"}),
        (lambda p, x: x @ jnp.tanh(p["w"]), LORA, {"w": "`tanh` at"}),
        (lambda p, x: x @ LORA["w"], {}, {"a constant": "closes over"}),
        (lambda p, x: p["table"][x[0].argmax()], TIED, {"table": "lookup_tables=True"}),
    ],
)
def test_each_wide_weight_has_its_reason(model, params, expected):
    report = explained(model, params, X)
    found = {
        path: text.replace(f"{models.__file__[:-9]}", "") for path, text in reasons(report).items()
    }
    assert found.keys() == expected.keys()
    assert not any("attention" in dot.reason for dot in report.dots)
    for path, text in expected.items():
        assert text in found[path] and bool(text) == bool(found[path])
        assert not text or path in str(report)


def test_a_model_that_was_never_quantized():
    report = fp8.explain(tied)(TIED, TOKENS)
    assert (report.fp8_share, report.kernel_share) == (0, 0)
    assert (
        "quantize_params" in reasons(report)["w"] and "quantize the weight" in report.dots[0].reason
    )
    with pytest.warns(UserWarning, match="no FP8 in this function") as caught:
        fp8.rewrite(tied, strict=True)(TIED, TOKENS)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_strict_is_quiet_with_any_fp8_and_so_is_plain_rewrite():
    fp8.rewrite(tied, strict=True)(fp8.quantize_params(tied, TIED, TOKENS), TOKENS)
    fp8.rewrite(tied)(TIED, TOKENS)


@pytest.mark.parametrize("heads", [(), (2,)])
def test_attention_is_not_told_to_quantize_a_weight(heads):
    def attention(q, k, v):
        return jax.nn.softmax(q @ jnp.swapaxes(k, -1, -2)) @ v

    report = fp8.explain(attention)(*[jnp.ones((*heads, T, D))] * 3)
    assert [("attention" in dot.reason, "quantize the" in dot.reason) for dot in report.dots] == [
        (True, False)
    ] * 2
    assert not report.weights


@pytest.mark.parametrize("product", [jnp.dot, fp8.dot], ids=["JAX's", "ours"])
def test_a_closed_over_fp8_weight_counts(product):
    w = fp8.quantize(LORA["w"], jnp.float8_e5m2)
    (weight,) = fp8.explain(lambda x: jax.lax.map(lambda x: product(x, w), x[None]))(X).weights
    assert (weight.format, weight.reason) == ("e5m2", "")
