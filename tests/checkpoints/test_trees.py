"""Nested trees and caches through `save` and `load`."""

import dataclasses
import json
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import jax_fp8 as fp8
from jax_fp8._src.checkpoints import container
from tests.support import BF16, E3M4, E4M3FN, F32, f64, lying, normal, random_fp8
from tests.support.checkpoint_files import advice, assert_same, codes, scales, write
from tests.support.optional import import_or_skip

STORED = Path(__file__).parent / "stored"


class Layer(NamedTuple):
    w: object
    b: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    layers: list
    name: str = dataclasses.field(metadata={"static": True})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def q():
    return lying(random_fp8(0, (8, 6), (4, 4)), 0)


def header(file):
    with safe_open(file, "np") as opened:
        return opened.metadata()


TREES = {
    "containers": lambda q: {"a": [q, (scales(2), None, q.T)], "b": {"c": {"d": scales()}}},
    "empty ones": lambda q: {"a": {}, "b": [], "c": (), "d": None},
    "keys": lambda q: {
        "n": {0: q, 10: q.T, 2: scales(1)},
        "t": {("a", 1): q},
        "s": {"0": q, "": q},
    },
    "ordered": lambda q: [OrderedDict(z=q, a=scales(2))],
    "paths that collide": lambda q: {
        "a/b": scales(1),
        "a": {"b": q, "b_": scales(2), "b.fp8_scale": scales(3)},
        "__metadata__": scales(4),
    },
    "one array": lambda q: q,
    "nothing": lambda q: None,
}


@pytest.mark.parametrize("name", TREES)
def test_round_trip(file, q, name):
    tree = TREES[name](q)
    fp8.save(file, tree)
    assert header(file)["jax_fp8.version"] == "2"
    assert_same(fp8.load(file), tree)
    assert_same(fp8.load(file.parent, like=tree), tree)


def test_numbers_and_strings_keep_their_types(file):
    tree = {"step": 2**70, "rate": 0.1, "best": float("inf"), "done": False, "note": ["naïve"]}
    fp8.save(file, tree | {"count": np.float64(2)})
    loaded = fp8.load(file)
    assert loaded.pop("count").dtype == np.float64
    assert repr(loaded) == repr(dict(sorted(tree.items())))


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_flat_dict_is_version_1(file, q, kind):
    fp8.save(file, kind({"a/b": q, "c": scales(2)}))
    assert header(file).keys() == {"format", "jax_fp8.version", "jax_fp8.arrays"}
    assert header(file)["jax_fp8.version"] == "1"


@pytest.mark.parametrize("frozen", [False, True])
def test_quantized_flax_parameters(file, frozen):
    flax, nn = import_or_skip("flax"), import_or_skip("flax.linen")
    model, x = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(32)]), normal(0, (4, 64))
    params = model.init(jax.random.key(0), x)
    params = flax.core.freeze(params) if frozen else params
    params8 = fp8.quantize_params(model.apply, params, x, where=lambda _: True)
    fp8.save(file, params8)
    for loaded in fp8.load(file), fp8.load(file, like=jax.eval_shape(lambda: params)):
        assert type(loaded) is type(params)
        assert isinstance(loaded["params"]["layers_0"]["kernel"], fp8.Fp8Array)
        assert_same(loaded, params8)
    fp8.save(file, params8["params"]["layers_0"])
    assert_same(fp8.load(file), params8["params"]["layers_0"])


def test_nnx_state(file):
    nnx = import_or_skip("flax.nnx")
    graph, state = nnx.split(nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0))))
    x = normal(0, (4, 64))

    def apply(state, x):
        return nnx.merge(graph, state)(x)

    state8 = fp8.quantize_params(apply, state, x, where=lambda _: True)
    fp8.save(file, state8)
    with pytest.raises(ValueError, match="has a flax.*which a file cannot rebuild"):
        fp8.load(file)
    loaded = fp8.load(file, like=jax.eval_shape(lambda: state))
    assert_same(loaded, state8)
    assert any(leaf.dtype == np.uint8 for leaf in jax.tree.leaves(loaded))
    np.testing.assert_array_equal(fp8.rewrite(apply)(loaded, x), fp8.rewrite(apply)(state8, x))


def test_other_nodes_need_a_template(file, q):
    tree = {"state": State([Layer(q, scales(6))], "mlp"), "mean": scales(2)}
    fp8.save(file, tree)
    with pytest.raises(ValueError, match=r"test_trees.Layer.*\n.*like=a tree.*\n.*like=dict"):
        fp8.load(file)
    wide = {"state": State([Layer(np.zeros((8, 6)), np.zeros(6))], "mlp"), "mean": np.zeros(2)}
    assert_same(fp8.load(file, like=wide), tree)
    flat = {"state/layers/0/w": q, "state/layers/0/b": scales(6), "mean": scales(2)}
    assert_same(fp8.load(file, like=dict), flat)
    assert_same(fp8.load(file, exclude="state/*"), {"mean": scales(2)})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"a": Layer(0, 0), "c": 0}, "like has 'c', which is not among"),
        ({"a": Layer(0, None)}, "no place for 1 .* such as 'a/b'.*exclude="),
        ({"a": Layer(np.zeros((6, 8)), 0)}, r"'a/w' has shape \(8, 6\), but like has \(6, 8\)"),
    ],
)
def test_a_template_that_does_not_fit(file, q, like, message, monkeypatch):
    fp8.save(file, {"a": Layer(q, scales(6))})
    assert_same(fp8.load(file, like={"a": Layer(0, None)}, exclude="a/b"), {"a": Layer(q, None)})
    monkeypatch.delattr(container.Tensor, "read")
    with pytest.raises(ValueError, match=message):
        fp8.load(file, like=like)


def test_filters_on_a_tree(file, q):
    fp8.save(file, {"layers": [{"w": q, "b": scales(6)}, {"w": q}], "step": 1})
    assert_same(fp8.load(file, include="layers/0/w"), {"layers": [{"w": q}, None]})
    raw = fp8.load(file, include="layers/1/*", raw="*/w")
    assert_same(raw, {"layers/1/w": q.data, "layers/1/w.fp8_scale": q.scale})
    assert fp8.load(file, BF16)["layers"][1]["w"].dtype == BF16
    with pytest.raises(ValueError, match="records its own blocks"):
        fp8.load(file, blocks={"*": (2, 2)})


def assert_takes_writes(loaded, cache):
    def append(cache):
        return jax.tree.map(lambda x: x.at[1].set(100.0) if x.ndim else x + 1, cache)

    step = jax.jit(fp8.rewrite(append, strict=True), donate_argnums=0)
    structure, written = jax.tree.structure(loaded), step(loaded)
    assert jax.tree.structure(written) == structure
    assert_same(written, step(cache))
    return written


def test_a_cache_still_takes_writes(file):
    keys = jnp.asarray(normal(0, (4, 2, 16), BF16))
    cache = fp8.quantize_cache({"layers": [(keys, -keys)], "length": jnp.int32(1)}, None)
    fp8.save(file, cache)
    assert_same(fp8.load(file), cache)
    written = assert_takes_writes(fp8.load(file), cache)
    assert (written["layers"][0][1].dequantize()[1] == 100).all()


def test_a_tree_loads_alone(tmp_path, q):
    fp8.save(tmp_path / "tree.safetensors", [q])
    save_file({"other": scales(2)}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="tree.safetensors holds a whole tree; load that file"):
        fp8.load(tmp_path)
    assert_same(fp8.load(tmp_path / "tree.safetensors"), [q])


def test_a_template_for_a_published_checkpoint(tmp_path):
    write(
        tmp_path, {"w": codes(4, 4), "w_scale": scales(), "b": scales(4), "odd_scale_inv": scales()}
    )
    _, exclude = advice(tmp_path, "pairs with no")
    loaded = fp8.load(tmp_path, F32, like=Layer(0, 0), **exclude)
    assert_same(loaded, Layer(fp8.Fp8Array(codes(4, 4), scales()), scales(4)))


@pytest.mark.parametrize(
    "tree",
    [
        {"name": "absent"},
        {"type": "list", "children": []},
        {"type": "dict", "keys": [], "children": [{"name": "0"}]},
        {"type": "dict", "keys": [{}], "children": [{"name": "0"}]},
        {"children": [{"name": "0"}]},
        3,
    ],
    ids=str,
)
def test_damaged_structure(file, tree):
    fp8.save(file, [scales(2)])
    save_file({"0": scales(2)}, file, header(file) | {"jax_fp8.tree": json.dumps(tree)})
    with pytest.raises(ValueError, match="model.safetensors does not describe its tensors"):
        fp8.load(file)
    assert_same(fp8.load(file, raw=True), {"0": scales(2)})


def test_version_2_still_opens():
    """The stored file stands for users' files: never write it again."""
    frozen = import_or_skip("flax.core").FrozenDict
    stored = fp8.load(STORED / "version2.safetensors")
    assert (stored.pop("step"), stored.pop("notes")) == (7, (None, "text", 0.5, True))
    values = np.array([[1, 2, 3], [-4, 0.5, 6]], np.float32)
    packed = lying(fp8.Fp8Array(values.astype(E4M3FN), values[:, 1:], (1, 2), BF16), 0)
    expected = {
        "params": frozen({"layers": {0: {"kernel": packed}}}),
        "ordered": OrderedDict([(("b", 1), values), (("a", 2), values.astype(BF16))]),
    }
    cache = stored.pop("cache")
    assert_same(stored, expected)
    np.testing.assert_array_equal(f64(cache[0]), [[448, 2, -1], [28, 896, 0]])
    assert_takes_writes(cache, fp8.quantize_cache([cache[0].dequantize()], None, dtype=E4M3FN))


def test_version_3_still_opens():
    """The stored file stands for users' files: never write it again."""
    stored = fp8.load(STORED / "version3.safetensors")
    values = np.array([[1, 2, 3], [-4, 0.5, 6]], np.float32)
    head = fp8.Fp8Array(values.astype(E3M4), values[:, 1:2], (1, 3), offset=values[:1])
    assert_same(stored["head"], head)
    assert_same(stored["codes"], values.astype(E3M4))
    keys = stored["cache"][0]
    assert keys.data.dtype == E3M4
    np.testing.assert_array_equal(keys.offset, [[100, 200, 300]])
    np.testing.assert_array_equal(f64(keys), [[115.5, 202, 299], [107, 231, 300]])
    assert_takes_writes(stored["cache"], fp8.quantize_cache_like([keys.dequantize()], [keys]))
