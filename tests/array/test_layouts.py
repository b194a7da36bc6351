"""`prepack`'s device layouts. Only a GPU is given any, so here the CPU stands in for one."""

import jax
import pytest
from jax import P
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.array import layouts
from tests.support import assert_product, f64, normal, random_fp8

X = normal(0, (2, 8))


@pytest.fixture
def packed(monkeypatch):
    monkeypatch.setattr(layouts, "PLATFORMS", (jax.default_backend(),))
    return fp8.prepack(random_fp8(0, (8, 8), (4, 2)), 0)


def order_of(q):
    return jax.tree.leaves(q)[0].format.layout.major_to_minor


def test_a_cpu_keeps_its_weights_row_major():
    with jax.default_device(jax.devices("cpu")[0]):
        assert order_of(fp8.prepack(random_fp8(0, (8, 8)), 0)) == (0, 1)


def test_a_layout_changes_no_value_and_may_be_lost(packed):
    plain = random_fp8(0, (8, 8), (4, 2))
    lost = jax.jit(lambda q: jax.tree.map(lambda leaf: leaf[::-1][::-1], q))(packed)
    assert (order_of(packed), order_of(lost)) == ((1, 0), (0, 1))
    for q in packed, lost:
        assert jax.tree.structure(q) == jax.tree.structure(plain)
        assert_array_equal(f64(q), f64(plain))
        assert_product(jax.jit(fp8.dot)(X, q), "mk,kn->mn", X, plain)


def test_a_transposed_array_keeps_its_order_in_memory(packed):
    assert (order_of(packed.T), order_of(random_fp8(0, (8, 4)).T)) == ((0, 1), (1, 0))


def test_shardings_keep_the_layout_on_the_same_devices(packed):
    assert order_of(jax.device_put(packed, fp8.shardings(packed, packed.sharding))) == (1, 0)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (P("x"), P(None, "x")))
    moved = fp8.prepack(jax.device_put(packed, fp8.shardings(packed, rows)), 0)
    turned = jax.device_put(moved, fp8.shardings(moved, columns))
    assert order_of(turned) == (1, 0) and turned.sharding.is_equivalent_to(columns, 2)
    assert_array_equal(f64(turned), f64(packed))


def test_a_file_keeps_the_layout(packed, tmp_path):
    fp8.save(tmp_path / "w.safetensors", {"w": packed})
    for shardings in None, {"w": fp8.shardings(packed, packed.sharding)}:
        loaded = fp8.load(tmp_path / "w.safetensors", shardings=shardings)["w"]
        assert order_of(loaded) == (1, 0)
        assert_array_equal(f64(loaded), f64(packed))


@pytest.mark.parametrize("options", [{}, {"calibration": [(X,)]}, {"prepack": False}], ids=str)
def test_quantize_params_lays_out_wide_and_fp8_weights(packed, options):
    def model(params, x):
        return x @ params["wide"] @ params["fp8"]

    params = {"wide": normal(1, (8, 8)), "fp8": random_fp8(0, (8, 8))}
    result = fp8.quantize_params(model, params, X, where=lambda _: True, **options)
    expected = (1, 0) if options.get("prepack", True) else (0, 1)
    assert order_of(result["wide"]) == order_of(result["fp8"]) == expected
    assert_array_equal(f64(result["fp8"]), f64(params["fp8"]))
