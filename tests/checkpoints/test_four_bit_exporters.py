"""FP4 weights that the exporters' own code writes or dequantizes."""

import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support.checkpoint_files import exponents, fp4, quantization, write
from tests.support.optional import import_or_skip

torch = import_or_skip("torch")
save_file = import_or_skip("safetensors.torch").save_file

pytestmark = pytest.mark.peers


def wide():
    weight = torch.randn(40, 192, generator=torch.Generator().manual_seed(0))
    return weight * torch.logspace(-2, 1, 192)


def assert_loads_as(folder, name, expected):
    np.testing.assert_array_equal(fp8.load(folder)[name].dequantize(np.float32), expected.numpy())


def test_gpt_oss(tmp_path):
    mxfp4 = import_or_skip("transformers.integrations.mxfp4")
    blocks = torch.from_numpy(fp4(3, 40, 96)[0].reshape(3, 40, 3, 16))
    scales = torch.from_numpy(exponents(3, 40, 3))
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    write(tmp_path, tensors, config=quantization("mxfp4"), save=save_file)
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_loads_as(tmp_path, "experts.down_proj", expected)


def test_deepseek_v4(tmp_path):
    finegrained = import_or_skip("transformers.integrations.finegrained_fp8")
    weight = torch.from_numpy(fp4(40, 96)[0]).view(torch.int8)
    scale = torch.from_numpy(exponents(40, 3)).view(torch.float8_e8m0fnu)
    config = quantization(weight_block_size=[128, 128]) | {"expert_dtype": "fp4"}
    write(tmp_path, {"w1.weight": weight, "w1.scale": scale}, config=config, save=save_file)
    expected = finegrained.Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32)
    assert_loads_as(tmp_path, "w1.weight", expected)


@pytest.mark.parametrize(
    ("preset", "format"),
    [("NVFP4A16", "nvfp4-pack-quantized"), ("MXFP4A16", "mxfp4-pack-quantized")],
)
def test_compressed_tensors(tmp_path, preset, format):
    ct = import_or_skip("compressed_tensors")
    utils = import_or_skip("compressed_tensors.quantization.utils")
    scheme, weight = ct.quantization.preset_name_to_scheme(preset, ["Linear"]), wide()
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    state = {"weight": weight}
    if preset.startswith("NV"):
        state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
    state["weight_scale"], _ = utils.calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale")
    )
    compressor = ct.BaseCompressor.get_value_from_registry(format)
    state = compressor.compress(state, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = quantization("compressed-tensors", config_groups=groups)
    write(tmp_path, {f"m.{key}": x for key, x in state.items()}, config=config, save=save_file)

    loaded = fp8.load(tmp_path, np.float32)["m.weight"].dequantize()
    # It dequantizes to bf16, whatever the model's dtype.
    expected = compressor.decompress(state, scheme)["weight"]
    assert expected.dtype == torch.bfloat16
    np.testing.assert_array_equal(loaded.astype("bfloat16").astype("f"), expected.float().numpy())


def test_modelopt_nvfp4(tmp_path):
    qtensor = import_or_skip("modelopt.torch.quantization.qtensor")
    q, scale, second = qtensor.NVFP4QTensor.quantize(wide(), 16)
    tensors = {"m.weight": q._quantized_data, "m.weight_scale": scale, "m.weight_scale_2": second}
    write(tmp_path, tensors, config=quantization("modelopt", quant_algo="NVFP4"), save=save_file)
    expected = q.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    assert_loads_as(tmp_path, "m.weight", expected)


def test_modelopt_mxfp4(tmp_path):
    qtensor = import_or_skip("modelopt.torch.quantization.qtensor")
    q, scale = qtensor.MXFP4QTensor.quantize(wide(), 32)
    tensors = {"m.weight": q._quantized_data, "m.weight_scale": scale.reshape(40, -1)}
    write(tmp_path, tensors, config=quantization("modelopt", quant_algo="MXFP4"), save=save_file)
    assert_loads_as(tmp_path, "m.weight", q.dequantize(scale=scale, block_sizes={-1: 32}))
