"""A rewritten function's changes to its arguments are kept, or it says that they cannot be."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from tests.support import E4M3FN, calls, run_on_kernels
from tests.support.optional import import_or_skip

nnx = import_or_skip("flax.nnx")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.ones((1, 1), np.float32)


class Accumulator(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(fp8.Fp8Array(np.ones((1, 1), E4M3FN), 1.0))
        self.h = nnx.Variable(jnp.zeros((1, 1)))

    def project(self, x):
        return x @ self.w[...]

    def __call__(self, x):
        self.h[...] += self.project(x)
        return self.h[...]


def call(model, x):
    return model(x)


@pytest.mark.parametrize(
    "function",
    [
        fp8.rewrite(call),
        nnx.jit(fp8.rewrite(call)),
        fp8.rewrite(nnx.jit(call)),
        fp8.rewrite(nnx.remat(call)),
        fp8.rewrite(lambda model, x: model(x) + 0),
    ],
)
def test_updates_reach_the_callers_module(function):
    model = Accumulator()
    assert [run_on_kernels(function, model, X).item() for _ in range(3)] == [1, 2, 3]
    assert model.h[...] == 3 and isinstance(model.w.get_value(), fp8.Fp8Array)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sow():
    def sown(model, x):
        y = model.project(x)
        model.sow(nnx.Intermediate, "seen", y)
        return y

    model = Accumulator()
    for i in 1, 2, 3:
        fp8.rewrite(sown)(model, i * X)
    assert [each.item() for each in model.seen.get_value()] == [1, 2, 3]


@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat])
@pytest.mark.parametrize("outside", [lambda f: f, jax.jit])
def test_a_transform_that_changes_nothing(transform, outside):
    def twice(model, x):
        return model.project(transform(Accumulator.project)(model, x))

    function, model = fp8.rewrite(twice, strict=True), Accumulator()
    assert outside(function)(model, X) == 1
    assert (calls(function, model, X), calls(function, model, X, target="quantize")) == (2, 0)
    _, returned = outside(fp8.rewrite(lambda model, x: (twice(model, x), model)))(model, X)
    assert isinstance(returned.w.get_value(), fp8.Fp8Array)


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.h, nnx.state])
def test_returning_the_state_is_enough_under_jit(part):
    function, model = fp8.rewrite(lambda model, x: (model(x), part(model))), Accumulator()
    for outside, count in (jax.jit, 0), (lambda f: f, 1):
        _, returned = outside(function)(model, X)
        assert (jax.tree.leaves(returned)[0], model.h[...]) == (1, count)


@pytest.mark.parametrize("zero", [0, np.int32(0)])
def test_state_in_a_scalar(zero):
    def count(variable):
        variable.set_value(variable.get_value() + 1)

    variable = nnx.Variable(zero)
    for _ in range(3):
        fp8.rewrite(count)(variable)
    assert variable.get_value() == 3


NNX_JITS = {
    "graph=False": lambda f, model: functools.partial(nnx.jit(f, graph=False), model),
    "graph_updates=False": lambda f, model: functools.partial(
        nnx.jit(f, graph_updates=False), model
    ),
    "jit_partial": lambda f, model: nnx.jit_partial(f, model, graph=False),
}


@pytest.mark.parametrize("kind", NNX_JITS)
def test_each_kind_of_nnx_jit(kind):
    model = Accumulator()
    function = NNX_JITS[kind](fp8.rewrite(lambda model, x: model(x) + 0), model)
    assert [run_on_kernels(function, X).item() for _ in range(3)] == [1, 2, 3]
    assert model.h[...] == 3 and isinstance(model.w.get_value(), fp8.Fp8Array)


def test_plain_jit_drops_an_update_as_it_does_with_no_rewriting():
    for function in call, fp8.rewrite(call):
        model = Accumulator()
        assert jax.jit(function)(model, X) == 1 and model.h[...] == 0


def test_a_module_from_outside_a_transformation_is_given_no_tracer():
    model = Accumulator()
    with pytest.raises(fp8.RewriteError, match=r"changes Accumulator.*h.*nnx\.jit"):
        jax.jit(lambda x: fp8.rewrite(lambda model, x: model(x) + 0)(model, x))(X)
    with pytest.warns(UserWarning, match="caller's argument does not see"):
        jax.jit(lambda x: fp8.rewrite(call)(model, x))(X)
    assert model.h[...] == 0


def test_an_fp8_weight_is_not_overwritten():
    def doubled(model):
        model.w[...] *= 2

    with pytest.raises(fp8.RewriteError, match="would be lost"):
        fp8.rewrite(doubled)(Accumulator())


def test_a_shared_variable_is_refused():
    first, second = Accumulator(), Accumulator()
    second.h = first.h
    with pytest.raises(fp8.RewriteError, match="more than once"):
        fp8.rewrite(lambda a, b, x: (a(x) + b(x), a, b))(first, second, X)


def test_batch_statistics_and_random_streams():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    ours, theirs, x = make(), make(), jnp.arange(32.0).reshape(8, 4)
    for _ in range(2):
        assert_allclose(fp8.rewrite(call)(ours, x), theirs(x), atol=1e-6)
    assert_allclose(ours.layers[0].mean[...], theirs.layers[0].mean[...])


def test_a_state_that_the_function_merges():
    graph, state = nnx.split(Accumulator())
    function = fp8.rewrite(lambda state, x: nnx.merge(graph, state)(x))
    assert [function(state, X).item() for _ in range(2)] == [1, 2]


def test_looking_changes_nothing():
    model = Accumulator()
    assert fp8.explain(call)(model, X).dots[0].fused
    fp8.quantize_params(call, model, X)
    assert model.h[...] == 0


@jax.tree_util.register_pytree_node_class
class Counter:
    def __init__(self, count):
        self.count = count

    def tree_flatten(self):
        return (self.count,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)

    def increment(self):
        self.count += 1
        return self.count


def test_other_objects_are_loud():
    with pytest.raises(fp8.RewriteError, match="changes Counter"):
        fp8.rewrite(lambda counter: counter.increment() * 2)(Counter(jnp.zeros(())))
    with pytest.warns(UserWarning, match="changes Counter"):
        fp8.rewrite(Counter.increment)(Counter(jnp.zeros(())))


def test_a_changed_container_or_setting_is_loud_without_jit():
    def remember(cache, x):
        cache["last"] = x + 1
        return x

    def switch(model, x):
        model.is_training = False
        return model.project(x)

    with pytest.warns(UserWarning, match=r"changes argument \[0\]\['last'\]"):
        fp8.rewrite(remember)({}, X)
    with pytest.warns(UserWarning, match="changes an attribute of Accumulator"):
        fp8.rewrite(switch)(Accumulator(), X)
    assert fp8.rewrite(lambda cache, x: (remember(cache, x), cache))({}, X)[1]["last"] == 2
    assert jax.jit(fp8.rewrite(remember))({}, X) == 1
