"""Checkpoints written without the code under test, and a comparison of bits."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_fp8 import Fp8Array, load
from tests.support import E4M3FN, bits, f64, normal

INDEX = "model.safetensors.index.json"


def codes(*shape):
    return normal(0, shape, E4M3FN)


def scales(*shape):
    return np.random.default_rng(1).uniform(1, 2, shape).astype(np.float32)


def exponents(*shape):
    """E8M0 scales, as the bytes in which exporters write them."""
    return np.random.default_rng(2).integers(110, 140, shape, np.uint8)


def fp4(*shape):
    """Codes packed along the last axis, and their values in E4M3. Every byte occurs."""
    packed = np.random.default_rng(0).permutation(np.prod(shape) // 2).astype(np.uint8)
    nibbles = np.stack([packed % 16, packed // 16], -1).reshape(shape)
    values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return packed.reshape(*shape[:-1], -1), values.astype(E4M3FN)


def as_bytes(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def with_header(metadata):
    """A `save` for `write`. Values other than strings become JSON."""
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}
    return lambda tensors, file: save_file(tensors, file, texts)


def quantization(method="fp8", **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def write(folder, *shards, config=None, save=save_file):
    """One file, or several and their index."""
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        save(shards[0], folder / "model.safetensors")
        return folder
    shard_of = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save(tensors, folder / name)
        shard_of |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))
    return folder


def assert_same(actual, expected):
    """The same tree, which holds an Fp8Array's block, order and dtype, and the same bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(bits(a), bits(b))


def assert_values(q, data, scale, *sizes):
    """Each element is its code times its block's scale. An axis has a size, or a list of them."""
    dense = np.exp2(scale - 127.0) if scale.dtype == np.uint8 else f64(scale)
    for axis, (size, length) in enumerate(zip(sizes, data.shape, strict=True)):
        dense = dense.repeat(size, axis).take(range(length), axis)
    assert q.data.dtype == data.dtype
    np.testing.assert_array_equal(f64(q), f64(data) * dense)


def advice(path, cause, given=None, **facts):
    """The arguments that the error offers, each as a dict. `facts` fill in the blanks."""
    with pytest.raises(ValueError, match=cause) as error:
        load(path, **given or {})
    offers = re.findall(r", pass (\w+=.*)$", str(error.value), re.MULTILINE)
    return [eval(f"dict({offer})", facts) for offer in offers]


def blocked(dtype="bfloat16"):
    """Two shards that part a weight from its scale, their config, and what they should load as."""
    data, scale, norm = codes(96, 80), scales(2, 2), scales(80)
    shards = {"a.weight": data}, {"a.weight_scale_inv": scale, "norm.weight": norm}
    expected = {"a.weight": Fp8Array(data, scale, (64, 64), dtype), "norm.weight": norm}
    return shards, quantization(weight_block_size=[64, 64]), expected
