"""MXFP4 and NVFP4 in each exporter's layout, against ml_dtypes' E2M1."""

import json

import jax
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import BF16, E4M3FN, E8M0, F32, assert_product, bits, f64, launches, normal
from tests.support.checkpoint_files import (
    advice,
    assert_same,
    assert_values,
    codes,
    exponents,
    fp4,
    quantization,
    scales,
    with_header,
    write,
)

N, K = 24, 96
FP4_GROUP = {"weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}}
COMPRESSED = quantization("compressed-tensors", config_groups={"group_0": FP4_GROUP})
MODELOPT = quantization("modelopt", quant_algo="NVFP4")
DEEPSEEK = quantization(weight_block_size=[128, 128]) | {"expert_dtype": "fp4"}


def block_scales(*shape):
    return (scales(*shape) ** 8).astype(E4M3FN)


PACKED, VALUES = fp4(N, K)
MX, NV, SECOND = exponents(N, K // 32), block_scales(N, K // 16), np.float32(0.37)


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        ({"m.weight": PACKED.view(np.int8), "m.scale": MX.view(E8M0)}, DEEPSEEK),
        ({"m.weight": PACKED.view(np.int8), "m.scale": MX}, {"model_type": "deepseek_v4"}),
        ({"m.weight_packed": PACKED, "m.weight_scale": MX}, COMPRESSED),
        ({"m.weight": PACKED, "m.weight_scale": MX}, quantization("modelopt", quant_algo="MXFP4")),
    ],
)
def test_mxfp4_is_exact(tmp_path, tensors, config):
    loaded = fp8.load(write(tmp_path, tensors, config=config))
    assert_same(loaded, {"m.weight": fp8.Fp8Array(VALUES, MX.view(E8M0), (1, 32), BF16)})


def test_the_files_own_four_bit_type_needs_no_config(tmp_path):
    end = PACKED.size + MX.size
    header = {
        "weight": {"dtype": "F4", "shape": [N, K], "data_offsets": [0, PACKED.size]},
        "scale": {"dtype": "F8_E8M0", "shape": MX.shape, "data_offsets": [PACKED.size, end]},
    }
    text, file = json.dumps(header).encode(), tmp_path / "model.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text + PACKED.tobytes() + MX.tobytes())
    assert_values(fp8.load(file)["weight"], VALUES, MX, 1, 32)


def test_gpt_oss(tmp_path):
    (packed, values), scale = fp4(3, N, K), exponents(3, N, K // 32)
    packed = packed.reshape(3, N, -1, 16)
    tensors = {"e.gate_up_proj_blocks": packed, "e.gate_up_proj_scales": scale}
    tensors |= {"mlp1_weight.blocks": packed, "mlp1_weight.scales": scale}
    loaded = fp8.load(write(tmp_path, tensors, config=quantization("mxfp4")))
    q = fp8.Fp8Array(values, scale.view(E8M0), (1, 1, 32), BF16)
    # Each has the shape that its own library's model gives it.
    assert_same(loaded, {"e.gate_up_proj": q.transpose(0, 2, 1), "mlp1_weight": q})


@pytest.mark.parametrize(
    ("weight", "second", "config", "expected"),
    [
        ("weight", "weight_scale_2", MODELOPT, f64(NV) * f64(SECOND)),
        ("weight_packed", "weight_global_scale", COMPRESSED, f64(NV) / f64(SECOND)),
    ],
)
def test_nvfp4_rounds_its_scale_once(tmp_path, weight, second, config, expected):
    inputs = {"m.input_global_scale": scales(1)}
    tensors = {f"m.{weight}": PACKED, "m.weight_scale": NV}
    write(tmp_path, tensors, {f"m.{second}": SECOND.reshape(1)} | inputs, config=config)
    q = fp8.Fp8Array(VALUES, expected.astype(F32), (1, 16), BF16)
    assert_same(fp8.load(tmp_path), {"m.weight": q} | inputs)
    assert len(fp8.load(tmp_path, raw="m.weight")) == 4


@pytest.mark.parametrize("second", [np.array(SECOND), scales(3), scales(3, 1, 1)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["out, in", "in, out"])
def test_modelopts_stacked_experts(tmp_path, second, axes):
    (packed, values), scale = fp4(3, N, K), block_scales(3, N, K // 16)
    tensors = {
        "e.down_proj": packed.transpose(axes).copy(),
        "e.down_proj_weight_scale": scale.transpose(axes).copy(),
        "e.down_proj_weight_scale_2": second,
    }
    q = fp8.Fp8Array(values, scale.astype(F32) * second.reshape(-1, 1, 1), (1, 1, 16), BF16)
    loaded = fp8.load(write(tmp_path, tensors, config=MODELOPT))
    assert_same(loaded, {"e.down_proj": q.transpose(axes)})


def test_fp4_beside_fp8(tmp_path):
    trunk = {"q.weight": codes(256, 256), "q.scale": exponents(2, 2).view(E8M0)}
    experts = {"e.0.w1.weight": PACKED.view(np.int8), "e.0.w1.scale": MX.view(E8M0)}
    loaded = fp8.load(write(tmp_path / "deepseek", trunk | experts, config=DEEPSEEK))
    assert (loaded["q.weight"].block, loaded["e.0.w1.weight"].block) == ((128, 128), (1, 32))

    trunk = {"q.weight": codes(8, 8), "q.weight_scale": scales()}
    experts = {"e.weight": PACKED, "e.weight_scale": NV, "e.weight_scale_2": np.array(SECOND)}
    layers = {"q": {"quant_algo": "FP8"}, "e": {"quant_algo": "NVFP4", "group_size": 16}}
    own = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    write(tmp_path, trunk | experts)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    loaded = fp8.load(tmp_path)
    assert_same(loaded["q.weight"], fp8.Fp8Array(*trunk.values(), dtype=BF16))
    assert_values(loaded["e.weight"], VALUES, NV.astype(F32) * SECOND, 1, 16)


def test_a_tensor_of_many_pieces(tmp_path):
    (packed, values), scale = fp4(515, 544), exponents(515, 17)
    write(tmp_path, {"m.weight": packed, "m.scale": scale}, config=DEEPSEEK)
    np.testing.assert_array_equal(bits(fp8.load(tmp_path)["m.weight"].data), bits(values))


NVFP4 = {"m.weight": PACKED, "m.weight_scale": NV, "m.weight_scale_2": np.array(SECOND)}
INT4 = quantization("compressed-tensors", config_groups={"a": {"weights": {"num_bits": 4}}})
REFUSED = {
    "no config": (NVFP4, None, "no config says that it is FP4"),
    "integers": ({"m.weight_packed": PACKED, "m.weight_scale": MX}, INT4, "no config says"),
    "no scale": ({"m.weight": PACKED}, MODELOPT, "'m.weight'.* is in FP4, but has no scale"),
    "gpt-oss, no scale": ({"up_proj_blocks": PACKED.reshape(N, 3, 16)}, None, "has no scale"),
    "no second scale": ({"m.weight": PACKED, "m.weight_scale": NV}, MODELOPT, "no second scale"),
    "only a second scale": (
        {"m.weight": PACKED, "m.weight_scale_2": scales()},
        MODELOPT,
        "'m.weight_scale_2'",
    ),
    "two second scales": (NVFP4 | {"m.weight_global_scale": scales()}, MODELOPT, "global_scale"),
    "a second scale a row": (NVFP4 | {"m.weight_scale_2": scales(N)}, MODELOPT, "one float"),
    "mx with a second scale": (NVFP4 | {"m.weight_scale": MX}, MODELOPT, "neither MXFP4"),
    "wide scales": ({"m.weight": PACKED, "m.weight_scale": scales(N, 3)}, MODELOPT, "neither"),
    "other blocks": (NVFP4 | {"m.weight_scale": block_scales(N, 3)}, MODELOPT, "does not fit"),
    "a zero point": (NVFP4 | {"m.weight_zero_point": scales(1)}, MODELOPT, "zero_point"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tmp_path, name):
    tensors, config, cause = REFUSED[name]
    rest = {"norm": scales(4)}
    *_, raw, exclude = advice(write(tmp_path, tensors | rest, config=config), cause)
    assert_same(fp8.load(tmp_path, **raw), tensors | rest)
    assert_same(fp8.load(tmp_path, **exclude), rest)


def test_modelopts_single_file_may_be_tiled(tmp_path):
    (packed, values), scale = fp4(128, 128), block_scales(128, 8)
    tiled = scale.reshape(4, 32, 2, 4).transpose(2, 1, 0, 3).reshape(128, 8)
    for offer, stored in enumerate([tiled, scale]):
        tensors = NVFP4 | {"m.weight": packed, "m.weight_scale": stored}
        write(tmp_path, tensors, save=with_header(MODELOPT))
        order = advice(tmp_path, "the order of the scale .* is not settled")[offer]
        loaded = fp8.load(tmp_path, **order)
        assert_values(loaded["m.weight"], values, scale.astype(F32) * SECOND, 1, 16)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("tensors", [NVFP4, {"m.weight": PACKED, "m.weight_scale": MX}])
def test_few_rows_stream(tmp_path, level, tensors, rows, dtype):
    w = fp8.load(write(tmp_path, tensors, config=MODELOPT), F32)["m.weight"]
    x = normal(0, (rows, K), dtype)
    with launches() as seen:
        y = jax.block_until_ready(fp8.dot(x, w.T, preferred_element_type=F32))
    assert seen == {"stream_nk": 1}
    assert_product(y, "mk,nk->mn", x, w)


def test_gpt_oss_experts_stream_as_they_are_loaded(tmp_path):
    tensors = {"up_proj_blocks": fp4(3, N, K)[0].reshape(3, N, 3, 16)}
    w = fp8.load(write(tmp_path, tensors | {"up_proj_scales": exponents(3, N, 3)}), F32)["up_proj"]
    x = normal(0, (1, K))
    with launches() as seen:
        y = jax.block_until_ready(fp8.ragged_dot(x, w, np.int32([0, 1, 0])))
    assert seen == {"stream_kn": 1}
    assert_product(y, "mk,kn->mn", x, f64(w)[1])
