"""`save`, and the other ways in which an Fp8Array is stored or moved."""

import json
import os
import pickle
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open
from safetensors.numpy import save_file

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8,
    WIDE,
    all_codes,
    assert_product,
    f64,
    lying,
    normal,
    random_fp8,
)
from tests.support.checkpoint_files import assert_same, codes, quantization, scales
from tests.support.optional import import_or_skip

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def arrays():
    made = {}
    for i, dtype in enumerate(FP8):
        for j, scale_dtype in enumerate((*WIDE, E8M0)):
            scale = scales(4, 2).astype(scale_dtype)
            data = all_codes(dtype).reshape(16, 16)
            made[f"formats.{i}.{j}"] = fp8.Fp8Array(data, scale, (5, 8), WIDE[(i + j) % 3])
    for i, block in enumerate([None, (1, 1, 1), (1, 1, None), (None,) * 3, (2, 4, 3)]):
        q = random_fp8(i, (3, 8, 10), block)
        made |= {f"plain.{i}": q, f"packed.{i}": lying(q, 1), f"turned.{i}": q.T}
        made[f"cycled.{i}"] = lying(q, 0)
    made["rows"] = fp8.Fp8Array(codes(8, 4), scales(8, 1))
    made["scalar"] = fp8.Fp8Array(codes(), 2.0)
    made["empty"] = fp8.Fp8Array(codes(0, 4), scales(0, 1), (1, None))
    return made | {f"bare.{dtype}": all_codes(dtype) for dtype in (*FP8, E8M0, BF16, F16)}


def test_round_trip(file, arrays):
    fp8.save(str(file), arrays)
    assert_same(fp8.load(file), arrays)
    assert os.listdir(file.parent) == [file.name]


def test_wide_arrays_of_any_layout(file):
    x = normal(0, (4, 6))
    arrays = {
        "transposed": x.T,
        "strided": x[::-1, ::2],
        "broadcast": np.broadcast_to(x[0], (3, 6)),
        "device": jnp.asarray(x),
        "double": x.astype(np.float64) / 3,
        "step": np.int64(2**40),
        "mask": x > 0,
        "complex": x * np.complex64(1j),
        "naïve/名": x[:0],
    }
    fp8.save(file, arrays | {"big-endian": x.astype(">f4")})
    assert_same(fp8.load(file), arrays | {"big-endian": x})


def test_nothing_to_save(file):
    fp8.save(file, {})
    assert fp8.load(file) == {}


def test_names_and_configs_mean_nothing_in_a_saved_file(file):
    q = random_fp8(0, (4, 4))
    arrays = {
        "w": q,
        "w.fp8_scale": q,
        "a.weight": codes(4, 4),
        "a.weight_scale": scales(),
        "b.weight_scale": scales(),
    }
    (file.parent / "config.json").write_text(json.dumps(quantization("awq")))
    fp8.save(file, arrays)
    assert_same(fp8.load(file.parent), arrays)
    assert fp8.load(file, F16)["w"].dtype == F16


@pytest.mark.peers
def test_pytorch_opens_the_file(file, arrays):
    torch = import_or_skip("torch")
    fp8.save(file, arrays)
    opened = import_or_skip("safetensors.torch").load_file(file)
    for name, array in arrays.items():
        parts = (array.data, array.scale) if isinstance(array, fp8.Fp8Array) else (array,)
        for key, leaf in zip((name, f"{name}.fp8_scale"), parts, strict=False):
            tensor = opened.pop(key)
            if leaf.dtype == jnp.float8_e3m4:  # PyTorch has no such dtype.
                leaf = np.asarray(leaf).view(np.uint8)
            assert (str(tensor.dtype), tensor.shape) == (f"torch.{leaf.dtype}", leaf.shape)
            np.testing.assert_array_equal(tensor.to(torch.float64).numpy(), f64(leaf))
    assert not opened


def rewritten(file, change):
    """Saves a small file, and changes its metadata."""
    fp8.save(file, {"w": fp8.Fp8Array(codes(4, 4), scales(2, 2), (2, 2))})
    with safe_open(file, "np") as opened:
        metadata = opened.metadata()
    save_file({"w": codes(4, 4), "w.fp8_scale": scales(2, 2)}, file, change(metadata))
    return file


def test_newer_version(file):
    with pytest.raises(ValueError, match="model.safetensors has format version 4.*upgrade"):
        fp8.load(rewritten(file, lambda metadata: metadata | {"jax_fp8.version": "4"}))


def test_stripped_metadata_does_not_drop_the_scales(file):
    with pytest.raises(ValueError, match="'w.fp8_scale'.*looks like the scale of 'w'"):
        fp8.load(rewritten(file, lambda _: None))


@pytest.mark.parametrize(
    "edit",
    [("[2, 2]", "[3, 4]"), ("[0, 1]", "[0, 0]"), ("w.fp8", "v"), ("float32", "?"), ("}", "")],
)
def test_damaged_metadata(file, edit):
    with pytest.raises(ValueError, match="model.safetensors"):
        fp8.load(rewritten(file, lambda old: {k: v.replace(*edit) for k, v in old.items()}))


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        (lambda: {"layer": {"w": {1, 2}}}, TypeError, "'layer/w' is a set"),
        (lambda: {b"w": scales(2)}, TypeError, "a key must be a string.*b'w'"),
        (lambda: {"__metadata__": scales(2)}, TypeError, "other than '__metadata__'"),
        (lambda: {"key": jax.random.key(0)}, TypeError, "'key' has dtype.*key_data"),
        (lambda: {"text": np.array(["a"])}, TypeError, "'text' has dtype"),
        (lambda: "model.safetensors", TypeError, "a path and then a tree"),
        (lambda: {"w": jax.tree.map(f64, random_fp8(0, (2, 2)))}, ValueError, "cannot save 'w'"),
    ],
)
def test_bad_input_leaves_the_old_file(file, tensors, error, message):
    file.write_bytes(b"old")
    with pytest.raises(error, match=message):
        fp8.save(file, tensors())
    assert file.read_bytes() == b"old"


def test_a_full_disk_leaves_the_old_file(file):
    old = {"w": random_fp8(0, (4, 4))}
    fp8.save(file, old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot save .*model.safetensors"):
            fp8.save(file, {"x": np.zeros(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(fp8.load(file), old)
    assert os.listdir(file.parent) == [file.name]


def test_bad_targets(tmp_path):
    with pytest.raises(IsADirectoryError, match="name a file"):
        fp8.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="no folder .*absent"):
        fp8.save(tmp_path / "absent" / "m.safetensors", {})
    with pytest.raises(ValueError, match="as an index"):
        fp8.save(tmp_path / "config.json", {})


def test_permissions(file, tmp_path):
    (tmp_path / "ordinary").touch()
    fp8.save(file, {})
    assert file.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    file.chmod(0o640)
    fp8.save(file, {})
    assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "read",
    [
        lambda: fp8.load(STORED / "version1.safetensors"),
        lambda: pickle.loads((STORED / "version1.pickle").read_bytes()),
    ],
    ids=["safetensors", "pickle"],
)
def test_version_1_still_opens(read):
    """The stored files stand for users' files: never write them again."""
    stored = read()
    assert stored.keys() == {"tensor", "packed", "mx", "bare", "wide"}
    values = np.array([[1, 2, 3], [-4, 0.5, 6]])
    for name, dtypes, block, scale in [
        ("tensor", (E4M3FN, F32, F32), None, 0.25),
        ("packed", (FP8[1], BF16, BF16), (1, 2), [[2, 2, 3], [4, 4, 5]]),
        ("mx", (FP8[2], E8M0, F16), (None, 2), [[0.5, 0.5, 8]]),
    ]:
        q = stored[name]
        assert ((q.data.dtype, q.scale.dtype, q.dtype), q.block) == (dtypes, block)
        np.testing.assert_array_equal(q.dequantize(), values * scale)
    assert_same([stored["bare"], stored["wide"]], [values.astype(FP8[3]), values.astype(BF16)])


def test_pickle(arrays):
    assert_same(pickle.loads(pickle.dumps(arrays)), arrays)


@pytest.fixture
def by_rows():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    return NamedSharding(Mesh(jax.devices()[:4], "x"), PartitionSpec("x"))


@pytest.mark.parametrize("block", [(1, None), (4, 8)])
def test_device_put_with_a_sharding(file, by_rows, block):
    q, x = random_fp8(0, (16, 16), block), normal(1, (16, 3))
    placed = jax.device_put(q, by_rows)
    assert placed.data.sharding == placed.scale.sharding == by_rows
    assert_same(placed, q)
    assert_product(placed @ x, "mk,kn->mn", q, x)
    fp8.save(file, {"w": placed})
    assert_same(fp8.load(file)["w"], q)


def test_device_put_with_a_sharding_a_leaf(by_rows):
    q = random_fp8(0, (16, 6))
    whole = NamedSharding(by_rows.mesh, PartitionSpec())
    placed = jax.device_put(q, jax.tree.unflatten(jax.tree.structure(q), [by_rows, whole]))
    assert [leaf.sharding for leaf in jax.tree.leaves(placed)] == [by_rows, whole]
    assert_same(placed, q)


def test_orbax(tmp_path, arrays):
    ocp = import_or_skip("orbax.checkpoint")
    # Orbax refuses arrays with no elements.
    tree = {k: q for k, q in arrays.items() if isinstance(q, fp8.Fp8Array) and k != "empty"}
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "step", target), tree)
