"""What pairs, what passes through, and what is refused."""

import json

import jax
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import BF16, E4M3FN, E8M0, F16, F32
from tests.support.checkpoint_files import (
    advice,
    as_bytes,
    assert_same,
    blocked,
    codes,
    quantization,
    scales,
    with_header,
    write,
)

W = codes(256, 256)


def test_other_tensors_keep_their_names_and_bits(tmp_path):
    others = {
        "a.input_scale": scales(),
        "a.activation_scale": scales(),
        "a.qscale_act": scales(1),
        "a.bias": scales(256).astype(BF16),
        "a.weight_zero_point": np.zeros(1, E4M3FN),
        "attention.k_scale": scales(),
        "bare.weight": W,
        "bare.scale_input": scales(),
        "lm_head.weight": scales(4, 4).astype(BF16),
        "norm.scale": scales(8),
        "other_norm.scale": codes(8),
        "logit_scale": scales(),
        "text_projection": codes(4, 4),
        "scaled_fp8": codes(0),
        "position_ids": np.array([1, 2**40]),
    }
    loaded = fp8.load(write(tmp_path, {"a.weight": W, "a.weight_scale": scales(), **others}))
    assert isinstance(loaded.pop("a.weight"), fp8.Fp8Array)
    assert_same(loaded, others)
    assert isinstance(loaded["bare.weight"], jax.Array)
    x = fp8.quantize(scales(2, 256), scale=loaded["a.input_scale"])
    assert x.scale.item() == others["a.input_scale"]


@pytest.mark.parametrize(
    ("config", "argument", "expected"),
    [
        (None, None, BF16),
        ({"torch_dtype": "float16"}, None, F16),
        ({"dtype": "float32"}, None, F32),
        ({"text_config": {"dtype": "float16"}}, None, F16),
        ({"dtype": "float8_e4m3fn", "quantization_config": None}, None, BF16),
        ({"torch_dtype": "float16"}, "float32", F32),
    ],
)
def test_dtype(tmp_path, config, argument, expected):
    write(tmp_path, {"weight": W, "weight_scale": scales(), "bias": scales(2)}, config=config)
    loaded = fp8.load(tmp_path, argument)
    assert (loaded["weight"].dtype, loaded["bias"].dtype) == (expected, F32)


def test_dtype_must_be_wide(tmp_path):
    with pytest.raises(TypeError, match="dtype must be one of"):
        fp8.load(tmp_path, np.int8)


REFUSED = {
    "no weight": ({"a.weight_scale": scales()}, "'a.weight_scale'.*pairs with no FP8 weight"),
    "no experts": ({"e.up_proj_scale_inv": scales(2, 2, 2)}, "'e.up_proj_scale_inv'.*pairs with"),
    "no mx weight": ({"a.scale": scales(2, 2).astype(E8M0)}, "'a.scale'.*pairs with no"),
    "no weight, unlike its peers": (
        {"a.weight": W, "a.scale": scales(2, 2), "b.scale": scales(2, 2)},
        "'b.scale'.*pairs with no",
    ),
    "wide weight": ({"a.weight": scales(2, 2), "a.weight_scale": scales()}, "pairs with no"),
    "integer weight": (
        {"a.weight": W.view(np.int8), "a.scale": scales(2, 2)},
        "'a.scale'.*'a.weight'.*not FP8",
    ),
    "gptq": ({"a.qweight": np.zeros((2, 2), np.int32), "a.scales": scales(2, 2)}, "'a.scales'"),
    "two scales": (
        {"a.weight": W, "a.weight_scale": scales(), "a.weight_scale_inv": scales()},
        "'a.weight'.*has two scales",
    ),
    "second level": (
        {"a.weight": W, "a.weight_scale": scales(), "a.weight_scale_2": scales()},
        "'a.weight_scale_2'.*not data times scale",
    ),
    "zero point": (
        {"a.weight": W, "a.weight_scale": scales(), "a.weight_zero_point": scales(1)},
        "'a.weight_zero_point'",
    ),
    "unknown name": ({"a.weight": W, "a.w_scales": scales()}, "'a.w_scales'.*scale of 'a.weight'"),
    "unknown child": ({"w": W, "w._scale": scales()}, "'w._scale'.*scale of 'w'"),
    "unknown weight name": ({"a.kernel": W, "a.scale": scales()}, "'a.scale'.*scale of 'a.kernel'"),
    "unknown twin": ({"w._data": W, "w._scale": scales()}, "'w._scale'.*scale of 'w._data'"),
    "shared stem": ({"e.w13_weight": W, "e.w13_scale": scales()}, "scale of 'e.w13_weight'"),
    "experts' zero point": (
        {"e.up": W, "e.up_scale": scales(), "e.up_zero_point": scales(1)},
        "'e.up_zero_point'.*not data times scale",
    ),
    "scale dtype": (
        {"a.weight": W, "a.weight_scale": np.ones((), np.int32)},
        "'a.weight_scale'.*must be f32",
    ),
    "unknown block": (
        {"a.weight": W, "a.weight_scale_inv": scales(4, 4)},
        "block size of 'a.weight'.*is missing.*weight_block_size",
    ),
    "groups of 32 that are not mx": (
        {"a.weight": W, "a.weight_scale": scales(256, 8)},
        "block size of 'a.weight'.*is missing",
    ),
    "second scale under another name": (
        {"a.weight": W, "a.scale_weight": scales(), "a.scale_weight_tensor": scales()},
        "'a.scale_weight_tensor'.*not data times scale",
    ),
    "bitsandbytes": (
        {
            "a.weight": np.zeros((8, 1), np.uint8),
            "a.weight.absmax": scales(2),
            "a.weight.quant_state.bitsandbytes__nf4": np.zeros(9, np.uint8),
        },
        "'a.weight.*not data times scale",
    ),
    "packed": (
        {"a.weight_packed": W.view(np.uint8), "a.weight_scale": codes(256, 32)},
        "'a.weight_scale'.*not FP8, and no config says that it is FP4",
    ),
    "mxfp4": (
        {"e.up_blocks": np.zeros((2, 2, 16), np.uint8), "e.up_scales": np.ones((2, 2), np.uint8)},
        "'e.up_scales'.*pairs with no",
    ),
    "unknown record": (
        {"a.weight": W, "a.weight_scale": scales(), "a.other_quant": np.ones(9, np.uint8)},
        "'a.other_quant'.*metadata of an unknown kind",
    ),
    "torchao with no header": (
        {"a._weight_qdata": W, "a._weight_scale": scales(256, 1)},
        "'a._weight_scale'.*pairs with no",
    ),
    "quanto's integers": (
        {"a.weight._data": W.view(np.int8), "a.weight._scale": scales(256, 1)},
        "'a.weight._scale'.*not FP8",
    ),
    "quanto with no scale": ({"a.weight._data": W}, "'a.weight._data'.*but has no scale"),
    "quanto with no data": ({"a.weight._scale": scales()}, "'a.weight._scale'.*pairs with no"),
    "rows or columns": ({"e": codes(2, 8, 8), "e_scale": scales(2, 8)}, "'e_scale'.*any of"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tmp_path, name):
    tensors, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        fp8.load(write(tmp_path, tensors))


@pytest.mark.parametrize("name", REFUSED)
def test_the_ways_past_a_refusal(tmp_path, name):
    """No weight comes without its scale, and no tensor is lost."""
    odd, message = REFUSED[name]
    sound = {"z.weight": W, "z.weight_scale_inv": scales(2, 2), "norm.weight": scales(4)}
    *_, raw, exclude = advice(write(tmp_path, odd | sound), message)
    rest = fp8.load(tmp_path, **exclude)
    assert rest.keys() - {"a.weight"} == {"z.weight", "norm.weight"}
    assert ("a.weight" in rest) == (name == "no weight, unlike its peers")
    assert rest["z.weight"].block == (128, 128)
    stored = {n: odd[n] for n in odd if not ("a.weight" in rest and n.startswith("a."))}
    assert_same(fp8.load(tmp_path, **raw), rest | stored)
    assert_same(fp8.load(tmp_path, raw=True), odd | sound)


def groups(*sizes):
    weights = [{"weights": {"strategy": "group", "group_size": size}} for size in sizes]
    return quantization("compressed-tensors", config_groups=dict(enumerate(weights)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (quantization("awq"), "'a.weight'.*config.json.*unknown quantization method 'awq'"),
        (quantization(weight_block_size=[64, 64]), "does not fit 'a.weight'.*config.json"),
        (groups(128, 192), "'a.weight_scale'.*any of"),
        (quantization(weight_block_size=[128]), "config.json has malformed.*two sizes"),
        (quantization(weight_block_size=[0, 128]), "config.json has malformed.*positive"),
        (quantization(weight_block_size="128"), "config.json has malformed"),
        ({"quantization_config": "fp8"}, "config.json has malformed"),
        ([], "config.json must hold a JSON object"),
    ],
)
def test_refused_by_config(tmp_path, config, message):
    write(tmp_path, {"a.weight": W, "a.weight_scale": scales(256, 2)}, config=config)
    with pytest.raises(ValueError, match=message):
        fp8.load(tmp_path)


def test_layers_with_different_blocks(tmp_path):
    tensors = {"a": W, "a_scale": scales(256, 2), "b": W, "b_scale": scales(256, 4)}
    loaded = fp8.load(write(tmp_path, tensors, config=groups(128, 64)))
    assert (loaded["a"].block, loaded["b"].block) == ((1, 128), (1, 64))


def test_a_group_that_gives_no_block_does_not_hide_the_others(tmp_path):
    layers = {"a": {"weights": {"strategy": "block", "block_structure": [192, 64]}}, "FP8": ["b"]}
    config = quantization("compressed-tensors", config_groups=layers)
    tensors = {"a": W, "a_scale": scales(2, 4), "b": W, "b_scale": scales(256, 1)}
    loaded = fp8.load(write(tmp_path, tensors, config=config))
    assert (loaded["a"].block, loaded["b"].block) == ((192, 64), None)
    # This shape fits the first group's blocks, and DeepSeek's too.
    write(tmp_path, {"a": codes(256, 64), "a_scale": scales(2, 1)})
    with pytest.raises(ValueError, match="'a_scale'.*any of"):
        fp8.load(tmp_path)


@pytest.mark.parametrize("section", ["text_config", "llm_config"])
def test_quantization_under_a_language_models_config(tmp_path, section):
    shards, config, expected = blocked()
    assert_same(fp8.load(write(tmp_path, *shards, config={section: config})), expected)


def test_modelopt_may_give_its_blocks_in_its_own_file(tmp_path):
    write(
        tmp_path, {"a": codes(192, 192), "a_scale": scales(2, 2)}, config=quantization("modelopt")
    )
    own = {"quantization": {"quant_algo": "FP8_PB_WO", "group_size": 96}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert fp8.load(tmp_path)["a"].block == (96, 96)


@pytest.mark.parametrize(("shape", "config"), [((8, 8, 3, 3), None), ((8, 4), groups(-1))])
def test_a_scale_for_each_output_channel(tmp_path, shape, config):
    data, scale = codes(*shape), scales(8, *[1] * (len(shape) - 1))
    loaded = fp8.load(write(tmp_path, {"a": data, "a_scale": scale}, config=config))
    assert_same(loaded, {"a": fp8.Fp8Array(data, scale, dtype=BF16)})


def test_unknown_mistral_format(tmp_path):
    write(tmp_path, {"a.weight": W, "a.qscale_weight": scales()})
    (tmp_path / "params.json").write_text(json.dumps({"quantization": {"qformat_weight": "nf4"}}))
    with pytest.raises(ValueError, match="params.json.*'nf4'"):
        fp8.load(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        quantization(),
        quantization(weight_block_size=[128, 128], modules_to_not_convert=["other"]),
        quantization("fbgemm_fp8"),
        quantization("modelopt", quant_algo="FP8"),
        groups(128),
    ],
)
@pytest.mark.parametrize("name", ["a.weight", "experts.down_proj"])
@pytest.mark.parametrize("in_header", [False, True])
def test_a_weight_has_lost_the_scale_that_its_config_promises(tmp_path, config, name, in_header):
    tensors = {name: W, "norm.weight": codes(8)}
    write(tmp_path, tensors, **{"save": with_header(config)} if in_header else {"config": config})
    raw, _ = advice(tmp_path, f"'{name}'.* has no scale, but .* says that the weights do")
    assert raw == {"raw": [name]}
    assert_same(fp8.load(tmp_path, **raw), tensors)


def test_a_module_that_the_config_leaves_out_needs_no_scale(tmp_path):
    tensors = {"model.embed_tokens.weight": W, "lm_head.weight": W}
    config = quantization(modules_to_not_convert=["embed_tokens", "lm_head"])
    assert_same(fp8.load(write(tmp_path, tensors, config=config)), tensors)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_blockwise"])
def test_a_weight_has_lost_the_scale_that_comfyuis_record_promises(tmp_path, format):
    record = {"format": format}
    write(tmp_path / "tensor", {"a.weight": W, "a.comfy_quant": as_bytes(record)})
    header = {"_quantization_metadata": {"layers": {"a": record}}}
    write(tmp_path / "header", {"a.weight": W}, save=with_header(header))
    for folder in "tensor", "header":
        with pytest.raises(ValueError, match="'a.weight'.* is recorded as scaled, but has no"):
            fp8.load(tmp_path / folder)


@pytest.mark.parametrize("shape", [(), (256, 1), (1, 256)])
def test_quanto(tmp_path, shape):
    scale, others = scales(*shape).astype(F16), {"a.input_scale": scales()}
    write(tmp_path, {"a.weight._data": W, "a.weight._scale": scale} | others)
    assert_same(fp8.load(tmp_path), {"a.weight": fp8.Fp8Array(W, scale, dtype=F16)} | others)


def test_a_scale_of_one_on_a_wide_layer(tmp_path):
    weight = scales(4, 4).astype(BF16)
    write(tmp_path, {"a.weight": weight, "a.scale_weight": np.ones(1, F32)})
    assert_same(fp8.load(tmp_path), {"a.weight": weight})


def test_block_sizes_written_as_floats(tmp_path):
    shards, _, expected = blocked()
    write(tmp_path, *shards, config=quantization(weight_block_size=[64.0, 64.0]))
    assert_same(fp8.load(tmp_path), expected)
    record = as_bytes({"format": "float8_e4m3fn_blockwise", "group_size": 64.0})
    write(tmp_path / "comfy", shards[0] | shards[1] | {"a.comfy_quant": record})
    assert_same(fp8.load(tmp_path / "comfy", exclude="*.comfy_quant"), expected)
    write(tmp_path, *shards, config=quantization(weight_block_size=[64.5, 64]))
    with pytest.raises(ValueError, match="config.json has malformed"):
        fp8.load(tmp_path)
