"""Scales that are not a plain grid of the config's blocks, written by each exporter's rule."""

import json

import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import BF16, assert_product, normal
from tests.support.checkpoint_files import (
    advice,
    assert_same,
    assert_values,
    codes,
    exponents,
    quantization,
    scales,
    write,
)

BLOCKS = quantization(weight_block_size=[128, 128])
EXPERTS = "experts.down_proj"


def modelopt_experts(folder, shape, model_type):
    """The scale has the shape of the transposed weight's grid."""
    data, scale = codes(*shape), scales(shape[0], shape[2] // 128, shape[1] // 128)
    config = quantization("modelopt", quant_algo="FP8_PB_WO", group_size=128)
    tensors = {EXPERTS: data, f"{EXPERTS}_weight_scale": scale[:, :, None, :, None].copy()}
    write(folder, tensors, config=config | {"model_type": model_type})
    return data, scale


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss", None])
@pytest.mark.parametrize("shape", [(2, 384, 256), (2, 256, 256)])
def test_modelopt_experts_need_their_order(tmp_path, shape, model_type):
    data, scale = modelopt_experts(tmp_path, shape, model_type)
    reshaped, transposed, _ = advice(tmp_path, "order of the scale .* not settled.*clips")
    grid = scale.swapaxes(1, 2)
    assert_values(fp8.load(tmp_path, **transposed)[EXPERTS], data, grid, 1, 128, 128)
    q = fp8.load(tmp_path, **reshaped)[EXPERTS]
    assert_values(q, data, scale.reshape(grid.shape), 1, 128, 128)
    with pytest.raises(ValueError, match="not settled"):
        fp8.load(tmp_path, blocks={EXPERTS: (128, 128)})


@pytest.mark.parametrize(
    ("shape", "model_type"), [((2, 128, 384), "llama4"), ((2, 256, 256), "qwen3_moe")]
)
def test_modelopt_experts_with_one_reading(tmp_path, shape, model_type):
    data, scale = modelopt_experts(tmp_path, shape, model_type)
    grid = scale.reshape(2, shape[1] // 128, shape[2] // 128)
    assert_values(fp8.load(tmp_path)[EXPERTS], data, grid, 1, 128, 128)


@pytest.mark.parametrize("size", [16, 64, 192])
def test_kohya(tmp_path, size):
    data, scale = codes(8, 192), scales(8, 192 // size, 1)
    q = fp8.load(write(tmp_path, {"a.weight": data, "a.scale_weight": scale}))["a.weight"]
    assert_values(q, data, scale[..., 0], 1, size)


@pytest.mark.parametrize(("name", "columns"), [("a.scale_weight", 200), ("a.weight_scale", 256)])
def test_kohyas_shape_outside_its_rule(tmp_path, name, columns):
    data, scale = codes(8, columns + 1), scales(8, -(-(columns + 1) // 64), 1)
    offer, _ = advice(write(tmp_path, {"a.weight": data, name: scale}), "block size .* is missing")
    assert_values(fp8.load(tmp_path, **offer)["a.weight"], data, scale[..., 0], 1, 64)


HEADS = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("name", "model", "rows"),
    [
        ("qkv_proj", HEADS, [96, 48, 48]),
        ("qkv_proj", {"text_config": HEADS | {"head_dim": 32}}, [128, 64, 64]),
        ("qkv_proj", HEADS | {"v_head_dim": 10}, [96, 48, 20]),
        ("gate_up_proj", {}, [40, 40]),
    ],
)
def test_fused_matrices_with_a_scale_each(tmp_path, name, model, rows):
    data, scale = codes(sum(rows), 96), scales(len(rows))
    tensors = {f"{name}.weight": data, f"{name}.weight_scale": scale}
    (q,) = fp8.load(write(tmp_path, tensors, config=quantization("modelopt") | model)).values()
    assert_values(q, data, scale[:, None], rows, 96)
    x = normal(0, (3, 96))
    assert_product(fp8.dot(x, q.T.astype(x.dtype)), "mk,nk->mn", x, q)


@pytest.mark.parametrize(
    ("name", "model"),
    [("qkv_proj", {}), ("qkv_proj", HEADS | {"head_dim": 8}), ("query_key_value", HEADS)],
)
def test_fused_matrices_of_unknown_sizes(tmp_path, name, model):
    data, scale = codes(192, 96), scales(3)
    write(tmp_path, {f"{name}.weight": data, f"{name}.weight_scale": scale}, config=model)
    offer, _ = advice(tmp_path, "joins matrices", rows_0=96, rows_1=48, rows_2=48)
    (q,) = fp8.load(tmp_path, **offer).values()
    assert_values(q, data, scale[:, None], [96, 48, 48], 96)


def table(scale):
    """Eleven shards, so that the order of their names is not that of their numbers."""
    data = np.split(codes(42, 8), range(4, 42, 4))
    shards = {f"t.shard_{number}.weight": part for number, part in enumerate(data)}
    return shards, {"t.weight_scale": scale}


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (42,), (42, 1)])
def test_sharded_table(tmp_path, shape):
    shards, scale = table(scales(*shape).astype(BF16))
    loaded = fp8.load(write(tmp_path, shards, scale))
    assert loaded.keys() == shards.keys()
    rows = np.broadcast_to(scale["t.weight_scale"].reshape(-1, 1), (42, 1))
    for number, (name, data) in enumerate(shards.items()):
        assert_values(loaded[name], data, rows[4 * number :][:4], 1, 8)
    with pytest.raises(ValueError, match="scale of 't.shard_0.weight'.* is in"):
        fp8.load(tmp_path / "model-00001-of-00002.safetensors")


def test_sharded_table_with_other_scales(tmp_path):
    shards, scale = table(scales(5, 1))
    (raw,) = advice(write(tmp_path, shards, scale), "serves several shards")
    assert_same(fp8.load(tmp_path, **raw), shards | scale)


def test_blocks_padded_for_each_shard(tmp_path):
    data, scale = codes(8 * 3392, 16), scales(8 * 27, 1)
    write(tmp_path, {"qkv.weight": data, "qkv.weight_scale_inv": scale}, config=BLOCKS)
    offer, _ = advice(tmp_path, r"does not fit .* in blocks of \(128, 128\)")
    q = fp8.load(tmp_path, **offer)["qkv.weight"]
    assert q.block == (64, None)
    assert_values(q, data, scale, ([128] * 26 + [64]) * 8, 128)


def test_padded_shards_come_before_a_size_that_happens_to_divide(tmp_path):
    data, scale = codes(2 * 192, 256), scales(2 * 2, 2)
    write(tmp_path, {"a": data, "a_scale": scale}, config=BLOCKS)
    padded, divided, _ = advice(tmp_path, "does not fit")
    assert_values(fp8.load(tmp_path, **padded)["a"], data, scale, [128, 64] * 2, 128)
    assert_values(fp8.load(tmp_path, **divided)["a"], data, scale, 96, 128)


@pytest.mark.parametrize("make_scale", [exponents, scales])
def test_one_table_with_its_own_blocks(tmp_path, make_scale):
    data, own, usual = codes(64, 96), make_scale(64, 3), make_scale(2, 3)
    tensors = {"t.weight": data, "t.scale": own, "a.weight": data, "a.scale": usual}
    write(tmp_path, tensors, config=quantization(weight_block_size=[32, 32]))
    # E8M0 in that shape is MXFP8 by definition.
    offer = {} if make_scale is exponents else advice(tmp_path, "does not fit 't.weight'")[0]
    loaded = fp8.load(tmp_path, **offer)
    assert_values(loaded["t.weight"], data, own, 1, 32)
    assert_values(loaded["a.weight"], data, usual, 32, 32)


def test_fp8_trunk_beside_integer_experts(tmp_path):
    trunk = {"layers.0.q.weight": codes(8, 8), "layers.0.q.weight_scale": scales()}
    experts = {}
    for number in range(40):
        module = f"layers.{number // 20}.experts.{number % 20}.up"
        experts[f"{module}.weight"] = exponents(8, 8)
        experts[f"{module}.weight_scale"] = codes(8, 1)
        experts[f"{module}.weight_scale_2"] = scales()
    layers = {"q": {"quant_algo": "FP8"}, "up": {"quant_algo": "W4A8_AWQ", "group_size": 16}}
    config = quantization("modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)
    write(tmp_path, trunk | experts, config=config)
    raw, exclude = advice(tmp_path, "which is not FP8.* In all, 40 of the 41")
    assert exclude == {"exclude": ["layers.*.experts.*.up.weight"]}
    expected = {"layers.0.q.weight": fp8.Fp8Array(*trunk.values(), dtype=BF16)}
    assert_same(fp8.load(tmp_path, **exclude), expected)
    assert_same(fp8.load(tmp_path, **raw), expected | experts)


def test_four_bit_tensors_are_bytes_when_raw(tmp_path):
    header = {
        "a": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]},
        "b": {"dtype": "F4", "shape": [2, 3], "data_offsets": [4, 7]},
        "c": {"dtype": "I8", "shape": [2], "data_offsets": [7, 9]},
    }
    text, content = json.dumps(header).encode(), np.arange(9, dtype=np.uint8)
    file = tmp_path / "m.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text + content.tobytes())
    raw, exclude = advice(file, "'a' .* is in FP4, but has no scale")
    rest = {"c": content[7:].view(np.int8)}
    assert_same(fp8.load(file, **exclude), rest)
    assert_same(fp8.load(file, **raw), rest | {"a": content[:4].reshape(2, 2), "b": content[4:7]})


def test_rows_or_columns(tmp_path):
    data, scale = codes(2, 8, 8), scales(2, 8)
    rows, columns, _ = advice(write(tmp_path, {"e": data, "e_scale": scale}), "any of")
    assert_values(fp8.load(tmp_path, **rows)["e"], data, scale[:, :, None], 1, 1, 8)
    assert_values(fp8.load(tmp_path, **columns)["e"], data, scale[:, None], 1, 8, 1)


def test_one_offer_covers_every_layer_alike(tmp_path):
    tensors = {}
    for layer, size in enumerate([64, 64, 32]):
        tensors |= {f"{layer}.w": codes(256, 256), f"{layer}.w_scale": scales(256 // size, 4)}
    first, _ = advice(write(tmp_path, tensors), "is missing")
    assert first == {"blocks": {"0.w": (64, 64), "1.w": (64, 64)}}
    second = advice(tmp_path, "'2.w'", first)[0]
    loaded = fp8.load(tmp_path, blocks=first["blocks"] | second["blocks"])
    assert [loaded[f"{layer}.w"].block for layer in range(3)] == [(64, 64), (64, 64), (32, 64)]


def test_a_flattened_grid(tmp_path):
    data, scale = codes(8, 12), scales(2, 3)
    write(tmp_path, {"a": data, "a_scale": scale.T.copy()})
    given = {"blocks": {"a": (4, 4)}}
    _, columns, _ = advice(tmp_path, r"make a grid of \(2, 3\)", given)
    assert_values(fp8.load(tmp_path, **given, **columns)["a"], data, scale, 4, 4)
    write(tmp_path, {"a": data, "a_scale": scale.reshape(1, 1, 6)})
    given, _ = advice(tmp_path, "is missing", rows=4, columns=4)
    rows, _, _ = advice(tmp_path, "make a grid", given)
    assert_values(fp8.load(tmp_path, **given, **rows)["a"], data, scale, 4, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"blocks": (4, 4)}, TypeError, "blocks must be a dict"),
        ({"blocks": {"a": 4}}, TypeError, "a block has an int"),
        ({"blocks": {"a": (0, 4)}}, ValueError, "must be positive"),
        ({"blocks": {"a": ([], 4)}}, ValueError, "one or more ints"),
        ({"blocks": {"a": ([4, 3], 4)}}, ValueError, "add up to 7, and not to 8"),
        ({"blocks": {"a": (1, 4, 4)}}, ValueError, "more axes than 'a'"),
        ({"blocks": {"a": (2, 2)}}, ValueError, r"make a grid of \(4, 4\)"),
        ({"blocks": {"a": (1, None)}}, ValueError, r"make a grid of \(8, 1\)"),
        ({"blocks": {"b": (4, 4)}}, ValueError, "blocks has 'b', which matches none"),
        ({"scale_order": {"a": "swizzled"}}, ValueError, "must be one of.*'tiled'"),
        ({"scale_order": {"a": "tiled"}}, ValueError, "does not fit.*in tiled order"),
    ],
)
def test_bad_layouts(tmp_path, arguments, error, message):
    write(tmp_path, {"a": codes(8, 8), "a_scale": scales(1, 8), "b": scales(2)})
    with pytest.raises(error, match=message):
        fp8.load(tmp_path, **arguments)
