"""The folders that `save` writes for other programs: their contents, and how they fail."""

import json
import os
import resource
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.checkpoints.files import INDEX, codes, quantization, scales
from tests.support import E8M0, FP8, f64, random_fp8

CONFIG = {"model_type": "llama", "dtype": "float32", "note": "naïve"}


def export(folder, tree, config=CONFIG):
    fp8.save(folder, tree, format="compressed-tensors", config=config)
    return json.loads((folder / "config.json").read_text())


def rows(seed=0):
    return random_fp8(seed, (8, 64), (1, None))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("block", "scale_dtype", "strategy"),
    [
        (None, np.float32, "tensor"),
        ((1, None), jnp.bfloat16, "channel"),
        ((3, None), np.float32, "channel"),
        ((1, 128), np.float32, "channel"),
        ((1, 16), np.float16, "group"),
        ((1, 32), E8M0, "group"),
        ((6, 48), np.float32, "block"),
        ((4, 16), E8M0, "block"),
    ],
)
def test_values_are_kept(tmp_path, block, scale_dtype, strategy):
    q = fp8.prepack(random_fp8(0, (8, 64), block, scale_dtype=scale_dtype), 0)
    config = export(tmp_path / "out", {"layers": [{"up": {"weight": q, "bias": scales(8)}}]})
    (group,) = config.pop("quantization_config")["config_groups"].values()
    assert (group["weights"]["strategy"], config) == (strategy, CONFIG)
    loaded = fp8.load(tmp_path / "out")
    assert loaded.keys() == {"layers.0.up.weight", "layers.0.up.bias"}
    np.testing.assert_array_equal(f64(loaded["layers.0.up.weight"]), f64(q))
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert os.listdir(tmp_path) == ["out"]


def test_tables_and_routers_are_widened(tmp_path):
    tree = {f"{m}.weight": rows() for m in ("m.embed_tokens", "m.mlp.gate", "m.fc", "lm_head")}
    config = export(tmp_path, tree, CONFIG | {"tie_word_embeddings": True})
    assert config["tie_word_embeddings"] is False
    assert config["quantization_config"]["ignore"][:2] == ["m.embed_tokens", "m.mlp.gate"]
    group = config["quantization_config"]["config_groups"]["group_0"]
    assert group["targets"] == ["Linear", "lm_head"]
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


def test_a_warning_of_what_vllm_refuses(tmp_path):
    with pytest.warns(UserWarning, match="q_proj, k_proj, v_proj of 'a'.*vLLM") as caught:
        export(tmp_path, {"a.q_proj.weight": rows(), "a.v_proj.weight": scales(8, 64)})
    assert caught[0].filename == __file__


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
    export(folder, {"new.fc.weight": random_fp8(0, (8, 8))})
    after = contents(folder)
    assert after.keys() == before.keys()
    changed = {path.name for path in after if after[path] != before[path]}
    assert changed == {"config.json", "model.safetensors"}
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o640
    assert list(fp8.load(folder)) == ["new.fc.weight"]


REFUSED = {
    "a.weight": [
        (lambda: random_fp8(0, (8, 8), dtype=FP8[1]), "float8_e5m2. Convert it"),
        (lambda: random_fp8(0, (8, 8), (None, 1)), "along its inputs alone.*transpose it"),
        (lambda: random_fp8(0, (8, 40), (1, 32)), "groups of 32 do not divide its 40"),
        (lambda: random_fp8(0, (2, 8, 8)), r"shape \(2, 8, 8\)"),
        (lambda: fp8.quantize_cache(jnp.ones((8, 8))), "it is a cache"),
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
        export(folder, {"new.fc.weight": random_fp8(0, (8, 8))})
    assert contents(folder) == before


def test_a_matrix_that_may_be_a_table_is_widened_with_a_warning(tmp_path):
    tree = {"m.fc.weight": rows(), "m.w.weight": rows()}
    with pytest.warns(UserWarning, match="'m.w.weight', are written dequantized") as caught:
        export(tmp_path, tree)
    assert caught[0].filename == __file__
    loaded = fp8.load(tmp_path)
    assert [isinstance(loaded[name], fp8.Fp8Array) for name in tree] == [True, False]
