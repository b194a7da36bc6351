"""`load(transform=...)`."""

import tracemalloc

import jax
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import normal
from tests.support.checkpoint_files import assert_same, blocked, scales, write


def by_rows(name, array):
    return fp8.quantize(array, block=(1, None))


def test_it_gets_each_array_that_load_would_give(tmp_path):
    shards, config, expected = blocked("float16")
    write(tmp_path, *shards, {"left_out": scales()}, config=config)
    loaded = fp8.load(tmp_path, "float16", exclude="left_out", transform=lambda *pair: pair)
    assert [name for name, _ in loaded.values()] == list(loaded)
    assert_same(dict(loaded.values()), expected)


def test_a_tree_keeps_its_structure_and_its_numbers(tmp_path):
    w, file = normal(0, (8, 4)), tmp_path / "tree.safetensors"
    fp8.save(file, {"layers": [w], "step": 3})
    loaded = fp8.load(file, transform=by_rows)
    assert loaded.pop("step") == 3
    assert_same(loaded, {"layers": [by_rows("", w)]})


def test_like_describes_the_result(tmp_path):
    w = normal(0, (8, 4))
    write(tmp_path, {"w": w})
    assert_same(fp8.load(tmp_path, like={"w": w.T}, transform=lambda _, x: x.T), {"w": w.T})
    with pytest.raises(ValueError, match=r"'w' has shape \(4, 8\)"):
        fp8.load(tmp_path, like={"w": w}, transform=lambda _, x: x.T)


def test_arrays_are_placed_first(tmp_path, mesh):
    w, seen = normal(0, (8, 4)), []

    def transform(name, array):
        seen.append(array.sharding.spec)
        return by_rows(name, array)

    loaded = fp8.load(write(tmp_path, {"w": w}), shardings=jax.P("x"), transform=transform)
    assert seen == [jax.P("x")]
    assert loaded["w"].data.addressable_shards[0].data.shape == (4, 4)
    assert_same(loaded, {"w": by_rows("", w)})


def test_wide_arrays_do_not_pile_up(tmp_path):
    w = normal(0, (512, 512))
    write(tmp_path, {f"w{i}": w for i in range(16)})
    fp8.load(tmp_path, transform=by_rows)  # Imports and compiling are not part of the peak.
    tracemalloc.start()
    fp8.load(tmp_path, transform=by_rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # NumPy's buffers are traced, and JAX's results are not.
    assert w.nbytes <= peak < 2.5 * w.nbytes


def test_mistakes(tmp_path):
    write(tmp_path, {"ids": np.arange(3, dtype=np.int32)})
    with pytest.raises(TypeError, match="transform must be a function"):
        fp8.load(tmp_path, transform="rowwise")
    with pytest.raises(TypeError, match="returned None for 'ids'"):
        fp8.load(tmp_path, transform=lambda *_: None)
    with pytest.raises(TypeError, match="transform was given 'ids'"):
        fp8.load(tmp_path, transform=by_rows)
