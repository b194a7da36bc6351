"""`load(shardings=...)`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import jax_fp8 as fp8
from jax_fp8._src.checkpoints import container
from tests.support import assert_product, f64, lying, normal, random_fp8
from tests.support.checkpoint_files import assert_same, codes, quantization, scales, write

P = jax.P
pytestmark = pytest.mark.skipif("jax.device_count() < 4", reason="needs four devices")


@pytest.fixture
def folder(tmp_path):
    tensors = {
        "up.weight": codes(16, 24),
        "up.weight_scale": scales(2, 3),
        "down.weight": codes(24, 16),
        "down.weight_scale": scales(),
        "norm.weight": scales(16),
    }
    return write(tmp_path, tensors, config=quantization(weight_block_size=[8, 8]))


def on_a_line(*spec):
    return NamedSharding(Mesh(jax.devices()[:4], "x"), P(*spec))


def assert_placed(loaded, whole, wide_shardings):
    expected = jax.device_put(whole, fp8.shardings(whole, wide_shardings))
    assert_same(loaded, expected)
    for actual, leaf in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
        assert actual.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)


@pytest.mark.parametrize("kind", ["specs", "named", "function", "patterns", "of leaves"])
def test_each_way_to_give_shardings(folder, mesh, kind):
    whole = fp8.load(folder)
    specs = {"up.weight": P("x", "y"), "down.weight": P(None, "x"), "norm.weight": P()}
    given = {
        "specs": specs | {"tied.weight": P()},
        "named": {name: NamedSharding(mesh, spec) for name, spec in specs.items()},
        "function": lambda name, shape: specs[name] if shape == whole[name].shape else None,
        "patterns": {"up.*": P("x", "y"), "*": P(), "down.weight": P(None, "x")},
        "of leaves": fp8.shardings(whole, specs),
    }
    loaded = fp8.load(folder, shardings=given[kind])
    assert_placed(loaded, whole, specs)
    # Shards cut the blocks of the second axis, so the scale is split along the first alone.
    up = loaded["up.weight"]
    assert [leaf.addressable_shards[0].data.shape for leaf in (up.data, up.scale)] == [
        (8, 12),
        (1, 3),
    ]


def test_one_placement_for_all(folder):
    whole, device = fp8.load(folder), jax.devices()[2]
    assert_placed(fp8.load(folder, shardings=on_a_line("x")), whole, on_a_line("x"))
    loaded = fp8.load(folder, shardings={"up.weight": None, "*": device})
    assert_same(loaded, whole)
    assert [leaf.device for leaf in jax.tree.leaves(loaded["down.weight"])] == [device] * 2
    assert loaded["up.weight"].data.device == jax.devices()[0]


@pytest.mark.filterwarnings("error")
def test_a_prepacked_tree_is_split_along_its_logical_axes(tmp_path, mesh):
    q, x = lying(random_fp8(0, (24, 16), (8, 8)), 0), normal(0, (4, 24))
    tree = {"layers": [{"w": q, "b": scales(16)}], "rest": (scales(4), scales(2)), "step": 3}
    fp8.save(tmp_path / "m.safetensors", tree)
    specs = {"layers": [{"w": P(None, "x"), "b": P("x")}], "rest": P("y")}
    loaded = fp8.load(tmp_path / "m.safetensors", shardings=specs)
    assert loaded.pop("step") == tree.pop("step")
    assert_placed(loaded, tree, specs)
    w = loaded["layers"][0]["w"]
    assert w.sharding.spec == P(None, "x")
    in_specs = P(), fp8.shardings(w, P(None, "x"))
    y = jax.jit(jax.shard_map(fp8.dot, in_specs=in_specs, out_specs=P(None, "x")))(x, w)
    assert_product(y, "mk,kn->mn", x, q)


@pytest.mark.parametrize("spec", [(), ("x",), (None, "x")])
def test_a_placed_cache_takes_donated_writes(tmp_path, spec):
    cache = fp8.quantize_cache(jnp.ones((8, 4, 16)), None)
    fp8.save(tmp_path / "m.safetensors", cache)
    loaded = fp8.load(tmp_path / "m.safetensors", shardings=on_a_line(*spec))
    double = jax.jit(fp8.rewrite(lambda c: c.at[3].set(2 * c[3])), donate_argnums=0)
    np.testing.assert_array_equal(f64(double(loaded)), f64(double(cache)))


@pytest.mark.parametrize(
    ("shardings", "error", "message"),
    [
        (lambda: {"up.weight": None}, ValueError, "nothing for 2 of the arrays.*'\\*'"),
        (lambda: on_a_line(None, "x"), ValueError, "'norm.weight'.*too few axes"),
        (lambda: P("x"), ValueError, "needs a mesh"),
        (lambda: {"*": "x"}, TypeError, "'x' is not a sharding"),
        (
            lambda: {"norm.*": NamedSharding(Mesh(jax.devices()[:3], "x"), P("x")), "*": None},
            ValueError,
            r"cannot place 'norm.weight', of shape \(16,\)",
        ),
        (
            lambda: {"up.*": fp8.shardings(random_fp8(0, (24, 16)).T, on_a_line()), "*": None},
            ValueError,
            "'up.weight'.*another format, block, dtype or offset",
        ),
    ],
)
def test_bad_shardings_fail_before_anything_is_read(folder, monkeypatch, shardings, error, message):
    monkeypatch.delattr(container.Tensor, "read")
    with pytest.raises(error, match=message):
        fp8.load(folder, shardings=shardings())


def test_the_host_holds_about_one_tensor(tmp_path, monkeypatch):
    """A CPU device copies a piece that is not contiguous, so what is traced is the host's."""
    data = np.zeros((1024, 1024), codes().dtype)
    write(tmp_path, *({f"{n}.w": data, f"{n}.w_scale": scales(8, 8)} for n in range(12)))
    sharding = on_a_line(None, "x")
    fp8.load(tmp_path, shardings=sharding)  # Imports are not part of the peak.
    earlier = jax.live_arrays()
    largest, read = [0], container.Tensor.read

    def watched(tensor):
        made = [x for x in jax.live_arrays() if not any(x is old for old in earlier)]
        largest.extend(shard.data.nbytes for x in made for shard in x.addressable_shards)
        return read(tensor)

    monkeypatch.setattr(container.Tensor, "read", watched)
    tracemalloc.start()
    loaded = fp8.load(tmp_path, shardings=sharding)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(loaded) == 12
    assert data.nbytes <= peak < 1.5 * data.nbytes
    assert max(largest) == data.nbytes // 4
