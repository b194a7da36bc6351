"""Records in tensors and headers: ComfyUI's, torchao's, ModelOpt's, and unknown ones."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_fp8 as fp8
from tests.support import BF16, E8M0, F16
from tests.support.checkpoint_files import (
    advice,
    as_bytes,
    assert_same,
    assert_values,
    codes,
    exponents,
    quantization,
    scales,
    with_header,
    write,
)

HEADER = "_quantization_metadata"
SCALED = {"a.weight": codes(8, 8), "a.weight_scale": scales(), "norm.weight": scales(8)}


def tiled(grid):
    """cuBLAS's order, an element at a time: tiles of 128 by 4, padded with zeros."""
    rows, columns = grid.shape[0] + -grid.shape[0] % 128, grid.shape[1] + -grid.shape[1] % 4
    stored = np.zeros(rows * columns, grid.dtype)
    for (row, column), value in np.ndenumerate(grid):
        tile = row // 128 * (columns // 4) + column // 4
        stored[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = value
    return stored.reshape(rows, columns)


def comfy(folder, data, scale, record, where="tensor"):
    tensors = {"a.weight": data, "a.weight_scale": scale}
    if where in ("tensor", "both"):
        tensors["a.comfy_quant"] = as_bytes(record)
    layer = "model.diffusion_model.a" if where == "prefixed header" else "a"
    header = {HEADER: {"format_version": "1.0", "layers": {layer: record}}}
    return write(folder, tensors, save=save_file if where == "tensor" else with_header(header))


@pytest.mark.parametrize("where", ["tensor", "header", "prefixed header", "both"])
@pytest.mark.parametrize("shape", [(256, 256), (32, 32), (200, 72), (128, 160)])
def test_comfyui_mxfp8(tmp_path, shape, where):
    data = codes(*shape)
    stored = np.pad(data.view(np.uint8), [(0, -n % 32) for n in shape]).view(data.dtype)
    scale = exponents(stored.shape[0], stored.shape[1] // 32)
    record = {"format": "mxfp8", "group_size": 32, "orig_dtype": "torch.bfloat16"}
    comfy(tmp_path, stored, tiled(scale), record | {"orig_shape": shape}, where)
    q = fp8.load(tmp_path)["a.weight"]
    assert (q.block, q.scale.dtype) == ((1, 32), E8M0)
    assert_values(q, data, scale, 1, 32)
    # ComfyUI itself records only the format, so nothing says where the padding begins.
    comfy(tmp_path, stored, tiled(scale).view(E8M0), {"format": "mxfp8"}, where)
    assert_values(fp8.load(tmp_path)["a.weight"], stored, scale, 1, 32)


@pytest.mark.parametrize(
    ("record", "scale_shape", "block"),
    [
        ({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}, (), (192, 192)),
        ({"format": "float8_e4m3fn", "convrot": False}, (1,), (192, 192)),
        ({"format": "float8_e4m3fn_rowwise"}, (192,), (1, 192)),
        ({"format": "float8_e4m3fn_blockwise", "group_size": 64}, (3, 3), (64, 64)),
        ({"format": "float8_e4m3fn_blockwise", "group_size": 96}, (2, 2), (96, 96)),
        ({"format": "float8_e4m3fn_blockwise", "params": {"group_size": 96}}, (2, 2), (96, 96)),
        ({"format": "float8_e4m3fn_block3d", "group_size": 64}, (192, 3, 1), (1, 64)),
    ],
)
@pytest.mark.parametrize("where", ["tensor", "header"])
def test_comfyui_formats(tmp_path, record, scale_shape, block, where):
    data, scale = codes(192, 192), scales(*scale_shape)
    loaded = fp8.load(comfy(tmp_path, data, scale, record, where))
    assert_values(loaded["a.weight"], data, scale.reshape(192 // block[0], -1), *block)
    assert ("a.comfy_quant" in loaded) == (where == "tensor")


@pytest.mark.parametrize("where", ["tensor", "header"])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"format": "fp8_shuffled"}, "format 'fp8_shuffled', which is unknown"),
        ({"format": "float8_e4m3fn", "convrot": True}, "unknown field 'convrot'"),
        ({"format": "float8_e4m3fn", "params": {"rotation": 0}}, "unknown field 'rotation'"),
        ({"format": "float8_e4m3fn", "orig_shape": [4, 16]}, r"gives the shape \(4, 16\)"),
        ({"format": "mxfp8", "group_size": "32"}, "is malformed"),
        ({"group_size": 8}, "is malformed"),
        ([1], "is malformed|is not understood"),
    ],
)
def test_unknown_comfyui_records(tmp_path, record, cause, where):
    data, scale = codes(8, 8), scales()
    ignore, raw, *_ = advice(comfy(tmp_path, data, scale, record, where), cause)
    assert_values(fp8.load(tmp_path, **ignore)["a.weight"], data, scale.reshape(1, 1), 8, 8)
    assert_same(fp8.load(tmp_path, **raw)["a.weight_scale"], scale)


def test_ignoring_one_layers_format_keeps_the_others(tmp_path):
    data, scale = codes(192, 192), scales(2, 2)
    records = {
        "a.comfy_quant": as_bytes({"format": "fp8_new"}),
        "b.comfy_quant": as_bytes({"format": "float8_e4m3fn_blockwise", "group_size": 96}),
    }
    write(tmp_path, SCALED | records | {"b.weight": data, "b.weight_scale": scale})
    ignore, *_ = advice(tmp_path, "'fp8_new'")
    assert_values(fp8.load(tmp_path, **ignore)["b.weight"], data, scale, 96, 96)


def test_a_record_that_is_not_json(tmp_path):
    write(tmp_path, SCALED | {"a.comfy_quant": np.array([123, 255], np.uint8)})
    with pytest.raises(ValueError, match="record of 'a.weight'.* is malformed"):
        fp8.load(tmp_path)


def test_records_that_disagree(tmp_path):
    data, scale = codes(192, 192), scales(2, 2)
    record = {"format": "float8_e4m3fn_blockwise", "group_size": 96}
    tensors = {"a.weight": data, "a.weight_scale": scale, "a.comfy_quant": as_bytes(record)}
    header = {HEADER: {"layers": {"a": record | {"group_size": 128}}}}
    ignore, *_ = advice(write(tmp_path, tensors, save=with_header(header)), "96, but the header")
    assert_values(fp8.load(tmp_path, **ignore)["a.weight"], data, scale, 96, 96)


@pytest.mark.parametrize("where", ["tensor", "header"])
def test_ignoring_a_stray_record_does_not_hide_the_tiles(tmp_path, where):
    data, scale, record = codes(128, 128), exponents(128, 4), {"format": "mxfp8"}
    tensors = {"z.weight": data, "z.weight_scale": tiled(scale)}
    if where == "tensor":
        write(tmp_path, tensors | {"a.comfy_quant": as_bytes(record)})
    else:
        write(tmp_path, tensors, save=with_header({HEADER: {"layers": {"a": record}}}))
    ignore, *_ = advice(tmp_path, "'a.weight', which is missing")
    tiles, rows, *_ = advice(tmp_path, "order of the scale .* not settled", ignore)
    assert_values(fp8.load(tmp_path, **ignore, **tiles)["z.weight"], data, scale, 1, 32)
    assert_values(fp8.load(tmp_path, **ignore, **rows)["z.weight"], data, tiled(scale), 1, 32)


def test_padded_tiles_with_no_record(tmp_path):
    data, scale = codes(96, 64), exponents(96, 2)
    write(tmp_path, {"a.weight": data, "a.weight_scale": tiled(scale)})
    offer, _ = advice(tmp_path, "fits no published layout")
    assert_values(fp8.load(tmp_path, **offer)["a.weight"], data, scale, 1, 32)


def test_a_record_whose_scale_is_gone(tmp_path):
    write(tmp_path, {"a.weight": codes(32, 32), "a.comfy_quant": as_bytes({"format": "mxfp8"})})
    with pytest.raises(ValueError, match="'a.weight'.* but has no scale"):
        fp8.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "scale", "block"),
    [
        ({"quant_algo": "MXFP8"}, exponents(128, 4), (1, 32)),
        ({"quant_algo": "FP8_PB_WO", "group_size": 64}, scales(2, 1, 2, 1), (64, 64)),
    ],
)
def test_modelopts_header_is_not_comfyuis(tmp_path, settings, scale, block):
    records = {"format_version": "1.0", "layers": {"a": {"format": settings["quant_algo"].lower()}}}
    save = with_header({HEADER: records} | quantization("modelopt", **settings))
    data = codes(128, 128)
    q = fp8.load(write(tmp_path, {"a.weight": data, "a.weight_scale": scale}, save=save))
    assert_values(q["a.weight"], data, scale.squeeze(), *block)


def torchao(folder, data, scale, kind="Float8Tensor", parts=("qdata", "scale"), **fields):
    record = {"_type": kind, "_data": fields, "_tensor_data_names": parts}
    header = {"a.weight": record, "quant_conv.bias": {"_type": "Tensor"}}
    save = with_header({"tensor_names": list(header), **header})
    shards = {"a._weight_qdata": data}, {"a._weight_scale": scale, "quant_conv.bias": scales(2)}
    return write(folder, *shards, config=quantization("torchao"), save=save)


@pytest.mark.parametrize("block", [(1, 192), (192, 1), (192, 192), (96, 96), (1, 64)])
def test_torchao(tmp_path, block):
    data, scale = codes(192, 192), scales(192 // block[0], 192 // block[1])
    dtype = {"_type": "torch.dtype", "_data": "float16"}
    loaded = fp8.load(torchao(tmp_path, data, scale, block_size=block, dtype=dtype, mm_config=None))
    assert loaded.keys() == {"a.weight", "quant_conv.bias"}
    assert loaded["a.weight"].dtype == F16
    assert_values(loaded["a.weight"], data, scale, *block)
    stored = fp8.load(tmp_path, include="a.weight", raw="a.weight")
    assert_same(stored, {"a._weight_qdata": data, "a._weight_scale": scale})
    with pytest.raises(ValueError, match="'a._weight_qdata'.* but has no scale"):
        fp8.load(tmp_path / "model-00001-of-00002.safetensors")


@pytest.mark.parametrize("swizzled", [False, True])
def test_torchao_mxfp8(tmp_path, swizzled):
    data, scale = codes(200, 96), exponents(200, 3)
    stored = tiled(scale).reshape(64, 16) if swizzled else scale
    fields = {"block_size": 32, "orig_dtype": None, "is_swizzled_scales": swizzled}
    torchao(tmp_path, data, stored.view(E8M0), "MXTensor", **fields)
    assert_values(fp8.load(tmp_path)["a.weight"], data, scale, 1, 32)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"kind": "Float8ShuffledTensor"}, "torchao Float8ShuffledTensor"),
        ({"parts": ["qdata", "scale", "act_pre_scale"]}, "not data times scale"),
        ({"block_size": [1]}, "is malformed"),
        ({"block_size": [1, 8], "rotation": 2}, "unknown field 'rotation'"),
    ],
)
def test_unknown_torchao_records(tmp_path, record, cause):
    *offers, raw, exclude = advice(torchao(tmp_path, codes(8, 8), scales(8, 1), **record), cause)
    assert list(fp8.load(tmp_path, **exclude)) == ["quant_conv.bias"]
    assert_same(fp8.load(tmp_path, **raw)["a._weight_scale"], scales(8, 1))
    assert len(offers) == ("rotation" in record)
    for offer in offers:
        assert_values(fp8.load(tmp_path, **offer)["a.weight"], codes(8, 8), scales(8, 1), 1, 8)


@pytest.mark.parametrize(
    "header",
    [
        {"quantization_format": "shuffled_v2"},
        {"Quant.Map": {"a": "hadamard"}},
        {"scale_layout": "swizzled"},
        {"quantization_config": {"method": "svdquant"}},
        {"quantization_config": "{"},
        quantization("awq"),
        {HEADER: {"format_version": "2.0", "layers": {}}},
        {HEADER: "not JSON"},
    ],
    ids=str,
)
def test_unknown_header_metadata(tmp_path, header):
    write(tmp_path, SCALED, save=with_header(header))
    ignore, raw, exclude = advice(tmp_path, "'a.weight'.*(not understood|unknown quantization)")
    assert isinstance(fp8.load(tmp_path, **ignore)["a.weight"], fp8.Fp8Array)
    assert_same(fp8.load(tmp_path, **raw), SCALED)
    assert list(fp8.load(tmp_path, **exclude)) == ["norm.weight"]


def test_ordinary_header_metadata(tmp_path):
    header = {
        "format": "pt",
        "modelspec.title": "A quantized model",
        "modelspec.quantization": "8 bits",
        "ss_fp8_base": "True",
        "ss_quantized_base": "nf4",
        "quantized_by": "a converter",
        "quantization": "fp8_e4m3fn_scaled",
        "tensor_names": "a.weight, norm.weight",
        "config": {"_type": "Settings", "layers": 2},
    }
    loaded = fp8.load(write(tmp_path, SCALED, save=with_header(header)))
    assert_same(loaded["a.weight"], fp8.Fp8Array(codes(8, 8), scales(), dtype=BF16))


def test_an_unknown_method_keeps_the_configs_blocks(tmp_path):
    data, scale = codes(192, 192), scales(2, 2)
    config = quantization("hqq", weight_block_size=[96, 96])
    write(tmp_path, {"a": data, "a_scale": scale, "norm": scales(2)}, config=config)
    ignore, _, exclude = advice(tmp_path, "unknown quantization method 'hqq'")
    assert_values(fp8.load(tmp_path, **ignore)["a"], data, scale, 96, 96)
    assert list(fp8.load(tmp_path, **exclude)) == ["norm"]


def test_an_unknown_method_of_wide_tensors(tmp_path):
    tensors = {"a": scales(2, 2)}
    _, raw = advice(write(tmp_path, tensors, config=quantization("rotated")), "'rotated'")
    assert_same(fp8.load(tmp_path, **raw), tensors)


def with_rotations(folder, *locations):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    transforms = {"config_groups": {"v": {"type": "hadamard", "apply": uses}}} if uses else {}
    config = quantization("compressed-tensors", transform_config=transforms)
    return write(folder, SCALED, config=config)


@pytest.mark.parametrize("location", ["input", "output", "q_attn", "k_cache"])
def test_weights_that_need_rotated_activations_are_refused(tmp_path, location):
    with_rotations(tmp_path, "weight_input", location)
    offer, *_ = advice(tmp_path, f"must rotate its activations too, at {location}")
    assert offer == {"ignore_metadata": ["transform_config"]}
    assert fp8.load(tmp_path, **offer)["a.weight"].shape == (8, 8)


@pytest.mark.parametrize("locations", [(), ("weight_input", "weight_output")])
def test_rotations_that_are_merged_into_the_weights_load(tmp_path, locations):
    assert isinstance(fp8.load(with_rotations(tmp_path, *locations))["a.weight"], fp8.Fp8Array)


@pytest.mark.parametrize("key", ["is_swizzled_scales", "convrot", "hadamard", "weight_layout"])
def test_a_flag_about_the_layout_is_no_plain_label(tmp_path, key):
    write(tmp_path, SCALED, save=with_header({key: "true"}))
    assert advice(tmp_path, "is not understood")[0] == {"ignore_metadata": [key]}


@pytest.mark.parametrize("leaf", ["zero_point", "weight_offset", "scale_2", "quant_meta"])
def test_an_unknown_part_beside_a_scaled_weight(tmp_path, leaf):
    write(tmp_path, SCALED | {f"a.{leaf}": np.ones(8, np.int8)})
    *_, offer = advice(tmp_path, f"a.{leaf}")
    assert list(fp8.load(tmp_path, **offer)) == ["norm.weight"]
