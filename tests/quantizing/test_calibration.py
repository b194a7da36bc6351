import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from jax_fp8._src.core.formats import FP8
from jax_fp8._src.quantizing import calibration, progress
from jax_fp8._src.quantizing.rounding import Rounder
from jax_fp8._src.quantizing.statistics import Gram, Statistics
from tests.support import bits, dequantized, f64, models, normal, run_on_kernels
from tests.support.models import MIXTURE, TIED, D, E, H, tied, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def inputs(seed, rows=512, depth=D, kind=0):
    """Mostly within four directions, which calibration can keep clear of rounding errors."""
    directions = normal(100 + kind, (4, depth))
    return normal(seed, (rows, 4)) @ directions + 0.02 * normal(seed + 50, (rows, depth))


def error(model, params, params8, *args):
    exact = f64(jax.jit(model)(params, *args))
    actual = f64(jax.jit(model)(dequantized(params8), *args))
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def calibrate(model, params, make=lambda seed: (inputs(seed),), **options):
    """Checks that it more than halves the error on new inputs, and changes nothing but codes."""
    nearest = fp8.quantize_params(model, params, *make(0), **options)
    batches = (make(seed) for seed in (1, 2))
    params8 = fp8.quantize_params(model, params, *make(0), calibration=batches, **options)
    assert jax.tree.structure(params8) == jax.tree.structure(nearest)
    for new, old in zip(jax.tree.leaves(params8), jax.tree.leaves(nearest), strict=True):
        assert jax.typeof(new) == jax.typeof(old)
        assert new.dtype == np.uint8 or np.array_equal(bits(new), bits(old))
    assert error(model, params, params8, *make(3)) < 0.5 * error(model, params, nearest, *make(3))
    return params8


def dense(p, x):
    return x @ p["w"]


RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8", "e3m4"]
RECIPES += [fp8.Spec(dtype, (8, 48), jnp.bfloat16) for dtype in FP8]


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
@pytest.mark.parametrize("prepack", [True, False])
def test_every_recipe(recipe, prepack):
    params, make = weights(w=(200, 140)), lambda seed: (inputs(seed, depth=200),)
    params8 = calibrate(dense, params, make, recipe=recipe, prepack=prepack)
    run_on_kernels(jax.jit(fp8.rewrite(dense, strict=True)), params8, *make(0))


def each_its_own(seed):
    """Inputs for three matrices, of which each would be harmed by another's statistics."""
    return (np.stack([inputs(seed, kind=kind) for kind in range(3)]),)


def scanned(p, xs, reverse=False):
    return lax.scan(lambda _, pair: (None, pair[0] @ pair[1]), None, (xs, p["w"]), reverse=reverse)[
        1
    ]


def while_looped(p, xs):
    def step(state):
        i, ys = state
        return i + 1, ys.at[i].set(xs[i] @ p["w"][i])

    return lax.while_loop(lambda state: state[0] < 3, step, (0, jnp.zeros((3, 512, H))))[1]


def mapped_while(p, xs):
    def lane(x, last):
        def step(state):
            return state[0] + 1, (x * (state[0] == last)) @ p["w"][state[0]]

        return lax.while_loop(lambda state: state[0] <= last, step, (0, jnp.zeros((512, H))))[1]

    return jax.vmap(lane)(xs, jnp.arange(3))


STACKS = {
    "scan": ((3, D, H), scanned),
    "reversed scan": ((3, D, H), functools.partial(scanned, reverse=True)),
    "while": ((3, D, H), while_looped),
    "mapped while": ((3, D, H), mapped_while),
    "indexed": ((3, D, H), lambda p, xs: jnp.stack([xs[i] @ p["w"][2 - i] for i in range(3)])),
    "batched": ((H, 3, D), lambda p, xs: jnp.einsum("hed,etd->teh", p["w"], xs)),
    "gathered": ((3, D, H), lambda p, xs: xs @ p["w"][jnp.array([2, 0, 1])]),
    "ragged": (
        (3, D, H),
        lambda p, xs: lax.ragged_dot(xs.reshape(-1, D), p["w"], jnp.full(3, 512)),
    ),
    "split columns": (
        (D, 3 * H),
        lambda p, xs: jnp.stack([x @ w for x, w in zip(xs, jnp.split(p["w"], 3, 1), strict=True)]),
    ),
    "split rows": (
        (3 * D, H),
        lambda p, xs: jnp.stack([x @ w for x, w in zip(xs, jnp.split(p["w"], 3), strict=True)]),
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_each_matrix_of_a_stack_has_its_own_inputs(name):
    shape, model = STACKS[name]
    calibrate(model, weights(w=shape), each_its_own)


def sharded(spec):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    specs = ({"w": spec}, jax.P(None, spec[0]))
    out = jax.P("x") if spec[0] else jax.P(None, "x")
    return jax.shard_map(dense, mesh=mesh, in_specs=specs, out_specs=out)


USES = {
    "transposed": ({"w": (H, D)}, lambda p, x: x @ p["w"].T),
    "on the left": ({"w": (H, D)}, lambda p, x: jax.vmap(lambda row: p["w"] @ row)(x)),
    "two axes": (
        {"w": (8, H, 4)},
        lambda p, x: jnp.einsum("tab,bha->th", x.reshape(-1, 4, 8), p["w"]),
    ),
    "merged axes": ({"w": (8, 4, H)}, lambda p, x: x @ p["w"].transpose(1, 0, 2).reshape(D, H)),
    "heads": ({"w": (D, 4, 12)}, lambda p, x: jnp.einsum("td,dnh->tnh", x, p["w"])),
    "joined": ({"w": (D, H), "v": (D, 8)}, lambda p, x: x @ jnp.concatenate([p["v"], p["w"]], 1)),
    "joined rows": (
        {"w": (20, H), "v": (12, H)},
        lambda p, x: x @ jnp.concatenate([p["v"], p["w"]]),
    ),
    "overlapping": ({"w": (D, H)}, lambda p, x: jnp.hstack([x @ p["w"], x @ p["w"][:, 5:20]])),
    "cond": (
        {"w": (D, H)},
        lambda p, x: lax.cond(x[0, 0] < 99, dense, lambda p, x: x[:, :1] * p["w"][0], p, x),
    ),
    "remat": ({"w": (D, H)}, jax.checkpoint(jax.jit(dense))),
    "our dot": ({"w": (D, H)}, lambda p, x: x @ p["w"] + 0 * fp8.dot(x, p["w"])),
    "columns on devices": ({"w": (D, H)}, lambda p, x: sharded(jax.P(None, "x"))(p, x)),
    "rows on devices": ({"w": (D, H)}, lambda p, x: sharded(jax.P("x", None))(p, x)),
}


@pytest.mark.parametrize("name", USES)
def test_however_the_weight_is_used(name):
    shapes, model = USES[name]
    calibrate(model, weights(**shapes), where=lambda c: True)


def test_sharded_weights_stay_where_they_are(mesh):
    def model(p, xs):
        return scanned(p, xs) + xs @ p["w"].at[jnp.arange(3)].get() + xs[0] @ p["w"][0]

    def make(seed):
        return (jax.device_put(each_its_own(seed)[0], jax.P(None, "y")),)

    params = jax.device_put(weights(w=(3, D, H)), jax.P(None, None, "x"))
    assert calibrate(model, params, make)["w"].sharding.spec == jax.P(None, None, "x")


def test_shard_map_on_the_present_mesh(mesh):
    specs = {"w": jax.P(None, "x")}, jax.P("y")
    model = jax.shard_map(dense, in_specs=specs, out_specs=jax.P("y", "x"))
    params = jax.device_put(weights(w=(D, H)), specs[0])
    calibrate(model, params, lambda seed: (jax.device_put(inputs(seed), specs[1]),))


@pytest.mark.parametrize("model", models.MIXTURES[:3])
def test_experts(model):
    calibrate(model, MIXTURE)


def test_an_expert_that_saw_nothing_is_rounded_to_nearest():
    def model(p, x):
        return lax.ragged_dot(x, p["b"], jnp.array([200, 0, 300, 0]))

    def make(seed):
        x = inputs(seed)
        x[500:] = np.nan  # Rows past the last group may hold anything.
        return (x,)

    params8 = fp8.quantize_params(model, MIXTURE, *make(0), calibration=[make(1)])
    nearest = fp8.quantize_params(model, MIXTURE, *make(0))
    same = [np.array_equal(f64(params8["b"][i]), f64(nearest["b"][i])) for i in range(E)]
    assert same == [False, True, False, True]


@pytest.mark.parametrize("head", ["table", "untied"])
def test_a_head_gets_the_best_of_several_scales(head, monkeypatch):
    def model(p, tokens):
        return (0 * p["table"][tokens] + hidden) @ p[head].T

    # As in GPT-2, a few of the head's inputs are far larger than the rest.
    hidden = normal(0, (100, D)) * np.where(np.arange(D) < 2, 100, 1).astype(np.float32)
    params, tokens = weights(table=(100, D), untied=(100, D)), jnp.arange(100)
    options = {"where": lambda c: True, "calibration": [(tokens,)]}
    searched = fp8.quantize_params(model, params, tokens, **options)
    monkeypatch.setattr("jax_fp8._src.quantizing.draft._HEAD_FACTORS", (np.float32(1),))
    plain = fp8.quantize_params(model, params, tokens, **options)
    assert error(model, params, searched, tokens) < 0.5 * error(model, params, plain, tokens)
    ratios = f64(searched[head].scale) / f64(plain[head].scale)
    assert ratios.min() >= 1 and ratios.max() < 2


@pytest.mark.parametrize(
    "x",
    [
        inputs(1, rows=1),
        inputs(1, rows=3),
        inputs(1) * (np.arange(D) < 5).astype(np.float32),
        np.ones((512, D), np.float32),
        inputs(1) * 1e-15,
        inputs(1) * 1e12,
        inputs(1) * np.logspace(-6, 6, D, dtype=np.float32),
    ],
    ids=["one sample", "three", "dead inputs", "constant", "tiny", "huge", "uneven"],
)
def test_poor_samples_do_no_harm(x):
    """Nor to unrelated inputs of the same sizes, in which the dead ones have come alive."""
    sizes = np.abs(x).max(0)
    params, unrelated = weights(w=(D, 512)), normal(9, (512, D)) * np.where(sizes, sizes, 1)
    nearest = fp8.quantize_params(dense, params, x)
    params8 = fp8.quantize_params(dense, params, x, calibration=[(x,)])
    assert error(dense, params, params8, x) <= error(dense, params, nearest, x)
    assert error(dense, params, params8, unrelated) < 2 * error(dense, params, nearest, unrelated)


def test_inputs_that_teach_nothing_are_told():
    params, x = weights(w=(D, H)), inputs(1)
    with pytest.warns(UserWarning, match="rounded w to nearest: no input but zeros"):
        params8 = fp8.quantize_params(dense, params, x, calibration=[(0 * x,)])
    np.testing.assert_array_equal(
        f64(params8["w"]), f64(fp8.quantize_params(dense, params, x)["w"])
    )
    spoiled = np.vstack([x, np.full((1, D), np.nan, np.float32), np.full((1, D), 1e30, np.float32)])
    with pytest.warns(UserWarning, match="left out inputs of w that are not finite"):
        params8 = fp8.quantize_params(dense, params, x, calibration=[(spoiled,)])
    clean = fp8.quantize_params(dense, params, x, calibration=[(x,)])
    np.testing.assert_array_equal(f64(params8["w"]), f64(clean["w"]))


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_columns_of_zeros_and_nans_stay_so(recipe):
    w = weights(w=(D, H))["w"].at[:, 0].set(0).at[3, 1].set(jnp.nan)
    q = fp8.quantize_params(dense, {"w": w}, inputs(0), recipe=recipe, calibration=[(inputs(1),)])
    values = f64(q["w"])
    assert (
        not values[:, 0].any() and np.isnan(values[:, 1]).all() and np.isfinite(values[:, 2:]).all()
    )


@pytest.mark.parametrize("dtype", FP8)
def test_unrelated_inputs_round_as_a_cast_does(dtype):
    values = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
    values = values[np.isfinite(values)]
    wide = np.concatenate([values, *(values[:-1] + np.diff(values) * t for t in (0.49, 0.5, 0.51))])
    rounder = Rounder(Gram(np.arange(1), np.eye(len(wide), dtype=np.float32), 9), dtype)
    codes, _ = rounder.round(wide[None], np.ones_like(wide[None]), np.arange(1), [np.float32(1)])
    np.testing.assert_array_equal(f64(codes[0]), f64(wide.astype(dtype)))


def test_statistics_are_bounded_and_passes_change_nothing(monkeypatch):
    def model(p, x):
        return lax.scan(lambda x, w: (x + x @ w, None), x, p["w"])[0]

    params, batches = weights(w=(10, D, D)), [(inputs(1),), (inputs(2, kind=1),)]
    at_once = fp8.quantize_params(model, params, inputs(0), calibration=batches)
    held, observe = [], Statistics.observe

    def counting(self, *args):
        observe(self, *args)
        held.append(sum(map(len, self._grams.values())))

    def refilled():
        buffer = np.empty_like(inputs(0))
        for (x,) in batches:
            buffer[:] = x
            yield (buffer,)

    monkeypatch.setattr(Statistics, "observe", counting)
    monkeypatch.setattr(calibration, "_STATISTICS_BYTES", 0)
    in_passes = fp8.quantize_params(model, params, inputs(0), calibration=refilled())
    assert max(held) == 4 and len(held) == 3 * 2 * 10
    np.testing.assert_array_equal(f64(in_passes["w"]), f64(at_once["w"]))


def test_batches_stream_and_each_kind_is_traced_once(monkeypatch, capsys):
    events = []

    def model(p, x, flip):
        events.append("traced")
        return (x[:, ::-1] if flip else x) @ p["w"]

    def batches():
        for seed, flip in enumerate([False, False, True, False, True]):
            events.append("read")
            yield inputs(seed), flip

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    fp8.quantize_params(model, weights(w=(D, H)), inputs(0), False, calibration=batches())
    assert events == ["traced", "read", "traced", "read", "read", "traced", "read", "read"]
    assert "Calibrating matrices: 1 of 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "gave no batches"),
        (models.TOKENS, "an iterable of tuples"),
        (3, "an iterable of tuples"),
        ([models.TOKENS], "batch 1 must be a tuple like the 1 arguments.*got ArrayImpl"),
        ([(models.TOKENS,), (models.TOKENS, 1)], "batch 2 must be a tuple.*got 2"),
        ([(jax.ShapeDtypeStruct((4,), jnp.int32),)], "needs the arrays' values"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp8.quantize_params(tied, TIED, models.TOKENS, calibration=batches)


def test_abstract_parameters_cannot_be_calibrated():
    with pytest.raises(TypeError, match="calibration= runs the model"):
        fp8.quantize_params(tied, jax.eval_shape(lambda: TIED), models.TOKENS, calibration=[])


MASSIVE = {
    "one channel": lambda first: first + 10_000 * (np.arange(256) == 7),
    "one direction": lambda first: first + 1000 * normal(9, (256,)),
    "just larger": lambda first: 1000 * first,
}


@pytest.mark.parametrize("tokens_a_call", [512, 1])
@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("kind", MASSIVE)
def test_massive_tokens_cost_the_others_nothing(kind, correlated, tokens_a_call):
    def sequences(seed):
        x = inputs(seed, depth=256) if correlated else normal(seed, (512, 256))
        x[::64] = MASSIVE[kind](x[::64])
        return x

    def model(p, x):
        return lax.map(lambda part: part @ p["w"], x.reshape(-1, tokens_a_call, 256))

    params, new = weights(w=(256, 128)), sequences(3)
    nearest = fp8.quantize_params(model, params, new)
    params8 = fp8.quantize_params(
        model, params, new, calibration=[(sequences(1),), (sequences(2),)]
    )
    ordinary, massive = np.delete(new, np.s_[::64], 0), new[::64]
    ours, plain = (
        [error(dense, params, p, x) for x in (ordinary, massive)] for p in (params8, nearest)
    )
    assert ours[0] <= (0.5 if correlated else 1) * plain[0]
    assert ours[1] < 1.5 * plain[1]


def test_a_weight_that_is_gathered_from_devices():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))

    def local(p, x):
        return x @ lax.optimization_barrier(lax.all_gather(p["w"], "x", tiled=True))

    model = jax.shard_map(local, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    params8 = calibrate(model, weights(w=(D, H)))
    run_on_kernels(jax.jit(fp8.rewrite(model, strict=True)), params8, inputs(0))
