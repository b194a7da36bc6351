"""The folders that `save` writes for other programs: their contents, and how they fail."""

import json
import os
import re
import resource
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import E8M0, FP8, f64, lying, random_fp8
from tests.support.checkpoint_files import INDEX, codes, quantization, scales

CONFIG = {"model_type": "llama", "dtype": "float32", "note": "naïve"}


def export(folder, tree, config=CONFIG, **options):
    fp8.save(folder, tree, format="compressed-tensors", config=config, **options)
    return json.loads((folder / "config.json").read_text())


def rows(seed=0):
    return random_fp8(seed, (8, 64), (1, None))


def blocks(*shape):
    return random_fp8(0, shape, (128, 128))


def mx():
    return random_fp8(0, (8, 64), (1, 32), scale_dtype=E8M0)


def scheme_of(config, module, is_linear=True):
    """As the readers find it: `ignore` first, then a group's names, and last the class."""
    settings = config["quantization_config"]

    def matches(targets):
        patterns = (each.removeprefix("re:") for each in targets if each.startswith("re:"))
        return module in targets or any(re.match(each, module) for each in patterns)

    groups = settings["config_groups"].values()
    named = [group for group in groups if matches(group["targets"])]
    by_class = [group for group in groups if is_linear and "Linear" in group["targets"]]
    assert len(named) <= 1
    found = [] if matches(settings["ignore"]) else named or by_class
    return found[0]["weights"]["strategy"] if found else None


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("block", "scale_dtype", "strategy", "inputs"),
    [
        (None, np.float32, "channel", ("token", None)),
        ((1, None), jnp.bfloat16, "channel", ("token", None)),
        ((3, None), np.float16, "channel", ("token", None)),
        ((64, 512), np.float32, "channel", ("token", None)),
        ((1, 32), E8M0, "group", ("group", 32)),
        ((128, 128), np.float32, "block", ("group", 128)),
        ((128, 128), E8M0, "block", ("group", 128)),
    ],
)
def test_values_are_kept(tmp_path, block, scale_dtype, strategy, inputs):
    q = lying(random_fp8(0, (200, 256), block, scale_dtype=scale_dtype), 0)
    config = export(tmp_path / "out", {"layers": [{"up": {"weight": q, "bias": scales(200)}}]})
    (group,) = config.pop("quantization_config")["config_groups"].values()
    assert (group["weights"]["strategy"], group["targets"], config) == (
        strategy,
        ["Linear"],
        CONFIG,
    )
    activations = group["input_activations"]
    assert (activations["strategy"], activations.get("group_size")) == inputs
    assert (activations["dynamic"], activations["type"], activations["num_bits"]) == (
        True,
        "float",
        8,
    )
    loaded = fp8.load(tmp_path / "out")
    assert loaded.keys() == {"layers.0.up.weight", "layers.0.up.bias"}
    np.testing.assert_array_equal(f64(loaded["layers.0.up.weight"]), f64(q))
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert os.listdir(tmp_path) == ["out"]


def test_tables_and_routers_are_widened(tmp_path):
    tree = {f"{m}.weight": rows() for m in ("m.embed_tokens", "m.mlp.gate", "m.fc", "lm_head")}
    config = export(tmp_path, tree, CONFIG | {"tie_word_embeddings": True})
    assert config["tie_word_embeddings"] is False
    assert scheme_of(config, "m.mlp.gate") is None
    assert scheme_of(config, "lm_head", is_linear=False) == "channel"
    table = fp8.load(tmp_path)["m.embed_tokens.weight"]
    assert table.dtype == np.float32 and (table == rows().dequantize()).all()


@pytest.mark.parametrize("source", ["dict", "file", "folder"])
def test_the_old_quantization_is_replaced(tmp_path, source):
    old = CONFIG | quantization("awq") | {"text_config": {"model_type": "x"} | quantization()}
    file, before = tmp_path / "config.json", json.dumps(old)
    file.write_text(before, "utf-8-sig")
    given = {"dict": old, "file": str(file), "folder": tmp_path}[source]
    config = export(tmp_path / "out", {"fc.weight": rows()}, given)
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert config["text_config"] == {"model_type": "x"}
    assert json.dumps(old) == before


def test_wide_activations(tmp_path):
    config = export(tmp_path, {"fc.weight": rows()}, activations="wide")
    assert config["quantization_config"]["config_groups"]["group_0"]["input_activations"] is None


WIDE = scales(8, 64)
EXPERT = "a.experts.0.w1"
# The matrices, the activations, the one that is named, and why.
UNSERVED = [
    ({EXPERT: rows}, "wide", EXPERT, "only on FP8 activations. Pass activations='dynamic'"),
    ({EXPERT: mx}, "dynamic", EXPERT, "no MXFP8 experts. Quantize it by rows"),
    ({"fc": lambda: blocks(8, 256)}, "wide", "fc", "SGLang.*Pass activations='dynamic'"),
    ({"fc": mx}, "wide", "fc", "SGLang.*Pass activations='dynamic'"),
    ({"fc": lambda: blocks(8, 200)}, "dynamic", "fc", "do not divide its 200 columns"),
    ({"lm_head": lambda: blocks(256, 256)}, "dynamic", "lm_head", "no head in blocks"),
]
for first, second in [
    ("a.q_proj", "a.v_proj"),
    ("a.k_proj", "a.v_proj"),
    ("a.gate_proj", "a.up_proj"),
    ("a.query", "a.value"),
    ("a.q_a_proj", "a.kv_a_proj_with_mqa"),
    ("a.in_proj_qkv", "a.in_proj_z"),
    ("a.in_proj_b", "a.in_proj_a"),
    (EXPERT, "a.experts.0.w3"),
]:
    partial = dict.fromkeys([first, second], lambda: blocks(64, 256))
    UNSERVED.append((partial, "dynamic", first, "its 64 rows must be whole blocks"))
    UNSERVED.append(({first: rows, second: lambda: WIDE}, "dynamic", second, "Quantize them alike"))


@pytest.mark.parametrize(("matrices", "activations", "named", "cause"), UNSERVED)
def test_what_the_servers_cannot_run(tmp_path, matrices, activations, named, cause):
    tree = {f"{module}.weight": make() for module, make in matrices.items()}
    with pytest.raises(ValueError, match=f"cannot hold '{named}.weight': .*{cause}"):
        export(tmp_path, tree, activations=activations)
    assert not os.listdir(tmp_path)


def test_the_last_of_joined_matrices_may_end_in_part_of_a_block(tmp_path):
    tree = {"a.q_a_proj.weight": blocks(256, 256), "a.kv_a_proj_with_mqa.weight": blocks(72, 256)}
    assert scheme_of(export(tmp_path, tree), "a.fused_qkv_a_proj") == "block"


def test_the_servers_own_names_find_their_schemes(tmp_path):
    """They join q, k and v, and look experts up as `.0.gate_proj` in a block that they name."""
    tree = {f"model.layers.{i}.fc.weight": rows() for i in range(20)}
    for layer, matrix in enumerate([rows(), WIDE, blocks(128, 128)]):
        leaves = [f"self_attn.{part}_proj" for part in "qkv"]
        leaves += [f"block_sparse_moe.experts.{e}.w{i}" for e in range(2) for i in (1, 2, 3)]
        tree |= {f"model.layers.{layer}.{leaf}.weight": matrix for leaf in leaves}
    config = export(tmp_path, tree, {"model_type": "mixtral"})
    for leaf in "self_attn.qkv_proj", "mlp.experts.0.gate_proj", "block_sparse_moe.experts.0.w2":
        found = [scheme_of(config, f"model.layers.{layer}.{leaf}") for layer in range(3)]
        assert found == ["channel", None, "block"]


def test_an_exception_follows_a_servers_renaming(tmp_path):
    """vLLM renames gpt-oss's `.self_attn.` to `.attn.`, and likewise the config's whole names."""
    tree = {f"model.layers.{i}.mlp.o_proj.weight": rows() for i in range(2)}
    tree["model.layers.0.self_attn.o_proj.weight"] = WIDE
    text = json.dumps(export(tmp_path, tree, {"model_type": "gpt_oss"}))
    renamed = json.loads(text.replace(".self_attn.", ".attn."))
    assert scheme_of(renamed, "model.layers.0.attn.o_proj") is None
    assert scheme_of(renamed, "model.layers.0.mlp.o_proj") == "channel"


@pytest.mark.parametrize(
    "config", [{"model_type": "vit"}, {"model_type": "llava", "tower": {"model_type": "vit"}}]
)
def test_a_model_that_may_be_renamed_has_exceptions_only_by_role(tmp_path, config):
    tree = {f"{module}.weight": WIDE for module in ("classifier", "a.gate", "a.word_embeddings")}
    tree |= {"a.0.dense.weight": blocks(8, 128), "a.1.dense.weight": blocks(8, 128)}
    written = export(tmp_path, tree | {"embed_out.weight": rows()}, config)
    renamed = {"b.o_proj": "block", "b.router": None, "classifier": None, "lm_head": "channel"}
    assert {module: scheme_of(written, module) for module in renamed} == renamed
    for odd in WIDE, rows():
        with pytest.raises(ValueError, match="'a.2.dense.weight'.*may rename.* a vit model"):
            export(tmp_path, tree | {"a.2.dense.weight": odd}, config)
    # Quantizing this one would not help.
    with pytest.raises(ValueError, match="'a.mix.weight'.*must be wide.*the default format"):
        export(tmp_path, tree | {"a.2.dense.weight": WIDE, "a.mix.weight": WIDE}, config)


@pytest.mark.parametrize(
    ("model_type", "block", "names"),
    [
        ("deepseek_v3", (1, 128, 128), "mlp.experts.{}.gate_proj up_proj down_proj"),
        ("qwen3_moe", (1, None, None), "mlp.experts.{}.gate_proj up_proj down_proj"),
        ("mixtral", (1, 1, None), "block_sparse_moe.experts.{}.w1 w3 w2"),
        ("llama4_text", (1, 1, None), "mlp.experts.{}.gate_proj up_proj down_proj"),
    ],
)
def test_stacked_experts(tmp_path, model_type, block, names):
    gate_up, down = random_fp8(0, (2, 512, 128), block), random_fp8(1, (2, 128, 256), block)
    axes = (0, 2, 1) if model_type == "llama4_text" else (0, 1, 2)
    tree = {"0.mlp.experts": {"gate_up_proj": gate_up.transpose(axes)}}
    with pytest.raises(ValueError, match="'0.mlp.experts.gate_up_proj'.*here they have shapes"):
        wrong = {"0.mlp.experts.down_proj": down.transpose(axes).transpose(0, 2, 1)}
        export(tmp_path, wrong | tree | {"fc.weight": rows()}, {"model_type": model_type})
    tree["0.mlp.experts"]["down_proj"] = down.transpose(axes)
    export(tmp_path, tree, {"model_type": model_type})

    module, _, leaves = names.rpartition(".")
    loaded = fp8.load(tmp_path)
    for number in range(2):
        expected = *np.split(f64(gate_up)[number], 2), f64(down)[number]
        for leaf, matrix in zip(leaves.split(), expected, strict=True):
            q = loaded.pop(f"0.{module.format(number)}.{leaf}.weight")
            assert isinstance(q, fp8.Fp8Array)
            np.testing.assert_array_equal(f64(q), matrix)
    assert not loaded


def test_experts_that_no_reader_scales_stay_stacked_and_are_widened(tmp_path):
    name, stack = "a.mlp.experts.gate_up_proj", random_fp8(0, (2, 8, 16), (1, None, 1))
    with pytest.warns(UserWarning, match="written dequantized.*gpt_oss") as caught:
        config = export(tmp_path, {name: stack, "fc.weight": rows()}, {"model_type": "gpt_oss"})
    assert caught[0].filename == __file__
    assert scheme_of(config, "a.mlp.experts.0.gate_proj") is None
    np.testing.assert_array_equal(fp8.load(tmp_path)[name], stack.dequantize())


@pytest.fixture
def folder(tmp_path):
    """An earlier export, among the user's other files."""
    export(tmp_path / "out", {"old.fc.weight": rows(1)})
    (tmp_path / "out" / "tokenizer.json").write_text("{}")
    (tmp_path / "out" / "notes").mkdir()
    (tmp_path / "out" / "notes" / "run.txt").write_text("kept")
    return tmp_path / "out"


def test_other_files_are_kept(folder):
    before = contents(folder)
    (folder / "config.json").chmod(0o640)
    export(folder, {"new.fc.weight": mx()})
    after = contents(folder)
    assert after.keys() == before.keys()
    changed = {path.name for path in after if after[path] != before[path]}
    assert changed == {"config.json", "model.safetensors"}
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o640
    assert list(fp8.load(folder)) == ["new.fc.weight"]


REFUSED = {
    "a.fc.weight": [
        (lambda: random_fp8(0, (8, 8), dtype=FP8[1]), "float8_e5m2. Convert it"),
        (lambda: random_fp8(0, (8, 8), (None, 1)), "along its inputs alone.*transpose it"),
        (
            lambda: random_fp8(0, (8, 40), (1, 32)),
            r"40 columns.*blocks of \(1, 32\).*vLLM and SGLang take",
        ),
        (lambda: random_fp8(0, (256, 256), (64, 64)), "blocks of 128 by 128"),
        (lambda: random_fp8(0, (2, 8, 8)), r"shape \(2, 8, 8\)"),
        (lambda: fp8.quantize_cache(jnp.ones((8, 8)), None), "it is a cache"),
        (lambda: codes(8, 8), "FP8 with no scale"),
    ],
    "a.kernel": [(rows, "named <module>.weight")],
    "b.input_scale": [(scales, "another quantization")],
    "b.weight_scale": [(scales, "another quantization")],
}


@pytest.mark.parametrize(
    ("name", "make", "cause"), [(name, *case) for name in REFUSED for case in REFUSED[name]]
)
def test_refused_by_name(folder, name, make, cause):
    before = contents(folder.parent)
    for target in folder, folder.parent / "new":
        with pytest.raises(ValueError, match=f"cannot hold '{name}': .*{cause}"):
            export(target, {"b.fc.weight": rows(), name: make()})
    assert contents(folder.parent) == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "gguf"}, ValueError, "format must be one of"),
        ({"activations": "static"}, ValueError, "activations must be one of"),
        ({"format": "jax_fp8", "config": None, "activations": "wide"}, TypeError, "only for"),
        ({"config": None}, TypeError, "go together"),
        ({"format": "jax_fp8"}, TypeError, "go together"),
        ({"config": 3}, TypeError, "a dict or a path"),
        ({"config": {}}, ValueError, "has a 'model_type'"),
        ({"config": {"model_type": "gpt2"}}, ValueError, "gpt2 model.*Conv1D"),
        ({"config": CONFIG | {"dtype": np.dtype("f")}}, TypeError, "not JSON serializable"),
        ({"tensors": {"a.weight": scales(2, 2)}}, ValueError, "quantize it first"),
        ({"tensors": {"a.b": scales(), "a": {"b": scales()}}}, ValueError, "both named 'a.b'"),
    ],
)
def test_bad_arguments(folder, arguments, error, message):
    before = contents(folder)
    usual = {"tensors": {"fc.weight": rows()}, "format": "compressed-tensors", "config": CONFIG}
    with pytest.raises(error, match=message):
        fp8.save(folder, **usual | arguments)
    assert contents(folder) == before


def test_a_layers_experts_must_be_alike(tmp_path):
    tree = {"a.experts.0.fc.weight": rows(), "a.experts.1.fc.weight": scales(8, 64)}
    with pytest.raises(ValueError, match="cannot hold 'a.experts.1.fc.weight'.*stack"):
        export(tmp_path, tree)


def test_bad_targets(folder):
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        export(folder / "tokenizer.json", {"fc.weight": rows()})
    (folder / INDEX).write_text("{}")
    with pytest.raises(FileExistsError, match="sharded checkpoint.*another folder"):
        export(folder, {"fc.weight": rows()})


@pytest.mark.parametrize("name", ["out", "new"])
def test_a_full_disk(folder, name):
    before, limits = contents(folder.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot save .*model.safetensors"):
            export(folder.parent / name, {"fc.weight": rows(), "large": np.zeros(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("had_config", [True, False])
def test_an_interruption_between_the_two_files(folder, monkeypatch, had_config):
    if not had_config:
        (folder / "config.json").unlink()
    before, replace = contents(folder), Path.replace

    def interrupted(source, target):
        if target.name == "model.safetensors":
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(folder, {"new.fc.weight": mx()})
    assert contents(folder) == before


def test_a_matrix_that_may_be_a_table_is_widened_with_a_warning(tmp_path):
    tree = {"m.fc.weight": rows(), "m.w.weight": rows()}
    with pytest.warns(UserWarning, match="'m.w.weight', are written dequantized") as caught:
        export(tmp_path, tree)
    assert caught[0].filename == __file__
    loaded = fp8.load(tmp_path)
    assert [isinstance(loaded[name], fp8.Fp8Array) for name in tree] == [True, False]
