"""Each exporter's layout, written by PyTorch and dequantized by it."""

import json
from dataclasses import dataclass, field

import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import BF16, assert_product, bits, normal
from tests.support.checkpoint_files import quantization, write
from tests.support.optional import import_or_skip

torch = import_or_skip("torch")
save_file = import_or_skip("safetensors.torch").save_file

pytestmark = pytest.mark.peers

N, K = 320, 576  # 128 divides neither.
BLOCKS = quantization(weight_block_size=[128, 128])
FBGEMM = quantization("fbgemm_fp8")


@dataclass
class Family:
    scale_name: str
    scale_shape: tuple
    covers: tuple  # The elements that share a scale, along each axis.
    config: dict | None
    scale_dtype: str = "float32"
    dtype: str = "float8_e4m3fn"
    name: str = "m.weight"
    shape: tuple = (N, K)
    side_files: dict = field(default_factory=dict)
    needs_config: bool = False


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return quantization("compressed-tensors", config_groups={"group_0": group})


def quark(**weight):
    return quantization("quark", global_quant_config={"weight": weight}, layer_quant_config={})


def modelopt(algorithm, **settings):
    return {"hf_quant_config.json": {"quantization": {"quant_algo": algorithm, **settings}}}


def mistral(**settings):
    return {"params.json": {"quantization": {"qformat_weight": "fp8_e4m3", **settings}}}


def experts(suffix, scale_shape, covers, config):
    name = "experts.gate_up_proj"
    return Family(name + suffix, scale_shape, covers, config, name=name, shape=(3, N, K))


SCALE, INVERSE = "m.weight_scale", "m.weight_scale_inv"
FAMILIES = {
    "deepseek": Family(INVERSE, (3, 5), (128, 128), BLOCKS),
    "qwen": Family(INVERSE, (3, 5), (128, 128), BLOCKS, "bfloat16"),
    "blocks of 120": Family(
        INVERSE, (3, 5), (120, 120), quantization(weight_block_size=[120, 120]), needs_config=True
    ),
    "deepseek e8m0": Family("m.scale", (3, 5), (128, 128), BLOCKS, "float8_e8m0fnu"),
    "tensor": Family(SCALE, (), (N, K), quantization()),
    "tensor e5m2": Family(SCALE, (1,), (N, K), quantization("modelopt"), dtype="float8_e5m2"),
    "tensor among blocks": Family(INVERSE, (), (N, K), BLOCKS),
    "compressed tensor": Family(SCALE, (1,), (N, K), compressed(strategy="tensor"), "bfloat16"),
    "compressed channel": Family(SCALE, (N, 1), (1, K), compressed(strategy="channel"), "float16"),
    "compressed block": Family(
        SCALE, (3, 5), (128, 128), compressed(strategy="block", block_structure=[128, 128])
    ),
    "compressed block as text": Family(
        SCALE,
        (5, 5),
        (64, 128),
        compressed(strategy="block", block_structure="64x128"),
        needs_config=True,
    ),
    "compressed group": Family(
        SCALE, (N, 9), (1, 64), compressed(strategy="group", group_size=64), needs_config=True
    ),
    "compressed group with no strategy": Family(
        SCALE, (N, 9), (1, 64), compressed(group_size=64), needs_config=True
    ),
    "compressed mx": Family(
        SCALE, (N, 18), (1, 32), compressed(strategy="group", group_size=32), "uint8"
    ),
    "modelopt channel": Family(
        SCALE, (N,), (1, K), None, side_files=modelopt("FP8_PER_CHANNEL_PER_TOKEN")
    ),
    "modelopt blocks": Family(
        SCALE, (2, 1, 3, 1), (128, 128), None, shape=(256, 384), side_files=modelopt("fp8_pb_wo")
    ),
    "modelopt blocks of 120": Family(
        SCALE,
        (3, 1, 5, 1),
        (120, 120),
        None,
        side_files=modelopt("FP8_PB_WO", group_size=120),
        needs_config=True,
    ),
    "modelopt mixed": Family(
        SCALE,
        (5, 1, 9, 1),
        (64, 64),
        None,
        side_files=modelopt(
            "MIXED_PRECISION",
            quantized_layers={
                "m": {"quant_algo": "FP8_PB_WO", "group_size": 64},
                "n": {"quant_algo": "FP8"},
            },
        ),
        needs_config=True,
    ),
    "modelopt mx": Family(SCALE, (N, 18), (1, 32), None, "uint8", side_files=modelopt("MXFP8")),
    "quark square": Family(
        SCALE, (N,), (1, N), quark(qscheme="per_channel", ch_axis=0), shape=(N, N)
    ),
    "quark columns": Family(
        SCALE,
        (N,),
        (N, 1),
        quark(qscheme="per_channel", ch_axis=1),
        shape=(N, N),
        needs_config=True,
    ),
    "quark fnuz": Family(SCALE, (), (N, K), quark(qscheme="per_tensor"), dtype="float8_e4m3fnuz"),
    "quark e5m2fnuz": Family(
        SCALE,
        (3, 5),
        (128, 128),
        quark(qscheme="per_block", block_size=[128, 128]),
        dtype="float8_e5m2fnuz",
    ),
    "quark mx": Family(
        SCALE, (N, 18), (1, 32), quark(qscheme="per_group", group_size=32, ch_axis=-1), "uint8"
    ),
    "fbgemm": Family(SCALE, (N, 1), (1, K), FBGEMM),
    "mxfp8": Family(INVERSE, (N, 18), (1, 32), quantization("mxfp8"), "uint8"),
    "mistral": Family("m.qscale_weight", (), (N, K), None, "bfloat16", side_files=mistral()),
    "mistral blocks": Family(
        "m.qscale_weight",
        (5, 5),
        (64, 128),
        None,
        side_files=mistral(block_size_out=64, block_size_in=128),
        needs_config=True,
    ),
    "comfyui": Family("m.scale_weight", (), (N, K), None),
    "experts in blocks": experts("_scale_inv", (3, 3, 5), (1, 128, 128), BLOCKS),
    "experts by row": experts("_scale", (3, N, 1), (1, 1, K), FBGEMM),
    "experts by column": experts("_scale", (3, 1, K), (1, N, 1), FBGEMM),
    "experts each": experts("_scale_inv", (3, 1, 1), (1, N, K), quantization()),
    "experts by halves": experts("_scale_inv", (3, 2, 1), (1, N // 2, K), quantization()),
    "experts as a vector": experts("_weight_scale", (3,), (1, N, K), quantization("modelopt")),
    "experts together": experts("_weight_scale", (), (3, N, K), quantization("modelopt")),
}


def make(family):
    """The weight, its scale, and their product."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(family.shape, generator=generator).to(getattr(torch, family.dtype))
    if family.scale_dtype in ("uint8", "float8_e8m0fnu"):
        exponents = torch.randint(110, 130, family.scale_shape, generator=generator)
        scale = exponents.to(torch.uint8).view(getattr(torch, family.scale_dtype))
        values = 2.0 ** (exponents - 127)
    else:
        scale = torch.rand(family.scale_shape, generator=generator) + 0.1
        scale = scale.to(getattr(torch, family.scale_dtype))
        values = scale.float()
    grid = [-(-n // size) for n, size in zip(family.shape, family.covers, strict=True)]
    dense = torch.kron(values.reshape(grid), torch.ones(family.covers))
    return weight, scale, weight.float() * dense[tuple(map(slice, family.shape))]


def raw(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


CASES = [(name, True) for name in FAMILIES]
CASES += [(name, False) for name, family in FAMILIES.items() if not family.needs_config]


@pytest.mark.parametrize(("name", "with_config"), CASES)
def test_family(tmp_path, name, with_config):
    family = FAMILIES[name]
    weight, scale, expected = make(family)
    shards = {family.name: weight}, {family.scale_name: scale}
    write(tmp_path, *shards, config=family.config if with_config else None, save=save_file)
    for file, content in family.side_files.items() if with_config else ():
        (tmp_path / file).write_text(json.dumps(content))

    loaded = fp8.load(tmp_path)

    assert list(loaded) == [family.name]
    q = loaded[family.name]
    assert (q.data.dtype.name, q.shape, q.dtype) == (family.dtype, family.shape, BF16)
    assert bits(q.data).tobytes() == raw(weight)
    assert bits(q.scale).tobytes() == raw(scale)
    np.testing.assert_array_equal(q.dequantize(np.float32), expected.numpy())


def test_tiny_block_scales_survive_a_product(tmp_path):
    weight, scale, _ = make(FAMILIES["deepseek"])
    write(tmp_path, {"m.weight": weight, INVERSE: scale * 1e-23}, config=BLOCKS, save=save_file)
    w, x = fp8.load(tmp_path, np.float32)["m.weight"], normal(0, (4, K))
    assert 0 < w.scale.max() < 2e-23
    assert_product(fp8.dot(x, w.T), "mk,nk->mn", x, w)
