"""Files, indexes, folders and names, whole and damaged."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_fp8 as fp8
from jax_fp8._src.checkpoints import container, loading
from tests.support.checkpoint_files import INDEX, assert_same, blocked, codes, scales, write

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
COMMIT = "a" * 40


@pytest.fixture
def expected():
    return blocked()[2]


@pytest.fixture
def folder(tmp_path):
    shards, config, _ = blocked()
    return write(tmp_path / "modèle [fp8]", *shards, config=config)


def edit_index(folder, changes):
    shard_of = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    shard_of = {name: shard for name, shard in shard_of.items() if shard is not None}
    (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))


@pytest.mark.parametrize("kind", [str, Path])
def test_folder_index_and_file(folder, tmp_path, expected, kind):
    shards, config, _ = blocked()
    single = write(tmp_path / "single", shards[0] | shards[1], config=config)
    for source in (folder, folder / INDEX, single, single / "model.safetensors"):
        assert_same(fp8.load(kind(source)), expected)


def test_shards_without_an_index(folder, expected):
    (folder / INDEX).unlink()
    (folder / f"._{FIRST}").write_bytes(b"macOS resource fork")
    assert_same(fp8.load(folder), expected)


def test_an_index_that_lists_the_single_file_is_followed(folder, expected):
    (folder / FIRST).rename(folder / "model.safetensors")
    edit_index(folder, {"a.weight": "model.safetensors"})
    assert_same(fp8.load(folder), expected)
    (folder / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match=SECOND):
        fp8.load(folder)
    with pytest.raises(ValueError, match=f"scale of 'a.weight'.* is in {SECOND}"):
        fp8.load(folder / "model.safetensors")


def test_the_index_picks_among_copies(folder, expected):
    shutil.copy(folder / FIRST, folder / "consolidated.safetensors")
    assert_same(fp8.load(folder), expected)
    (folder / INDEX).unlink()
    with pytest.raises(ValueError, match="'a.weight' is in both .*consolidated"):
        fp8.load(folder)


def test_a_scale_that_the_index_omits_is_used(folder, expected):
    edit_index(folder, {"a.weight_scale_inv": None})
    assert_same(fp8.load(folder), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(folder, expected, encoding):
    for file in (folder / "config.json", folder / INDEX):
        text = json.dumps(json.loads(file.read_text()) | {"é": 1}, indent=2, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert_same(fp8.load(folder), expected)


@pytest.fixture
def snapshot(folder, tmp_path):
    """`folder` as the Hugging Face cache holds it."""
    root = tmp_path / "cache" / "models--owner--model"
    snapshot = root / "snapshots" / COMMIT
    for each in (snapshot, root / "blobs", root / "refs"):
        each.mkdir(parents=True)
    (root / "refs" / "main").write_text(COMMIT)
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, root / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def test_cache_folder_of_links(snapshot, expected):
    assert_same(fp8.load(snapshot), expected)
    assert_same(fp8.load(snapshot / INDEX), expected)
    (snapshot / "config.json").resolve().unlink()
    with pytest.raises(FileNotFoundError, match="config.json"):
        fp8.load(snapshot)


def test_cached_name_offline_without_torch(snapshot, tmp_path):
    program = (
        "import sys, jax_fp8\n"
        "assert not {'safetensors', 'huggingface_hub', 'tqdm'} & set(sys.modules)\n"
        "sys.modules['torch'] = None\n"
        "print(jax_fp8.load('owner/model')['a.weight'].block)\n"
        "jax_fp8.load('owner/absent')\n"
    )
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout == "(64, 64)\n", done.stderr
    assert "OSError: 'owner/absent' is not a local path, and downloading it" in done.stderr


@pytest.fixture
def downloads(folder, tmp_path, monkeypatch):
    """Serves `folder` in place of the hub, and gives the folder that downloads go to."""
    target = tmp_path / COMMIT
    target.mkdir()

    def snapshot_download(name, *, allow_patterns, **_):
        assert name == "owner/model"
        for file in folder.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, target)
        return str(target)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return target


@pytest.mark.parametrize("kind", [str, Path])
def test_a_name_downloads_one_copy(folder, downloads, expected, kind):
    wanted = set(os.listdir(folder))
    for extra in ("consolidated.safetensors", "pytorch_model.bin"):
        shutil.copy(folder / FIRST, folder / extra)
    assert_same(fp8.load(kind("owner/model")), expected)
    assert set(os.listdir(downloads)) == wanted


def test_a_name_without_an_index(folder, downloads, expected):
    (folder / INDEX).unlink()
    assert_same(fp8.load("owner/model"), expected)


@pytest.mark.parametrize(
    "path", ["", "absent", "./owner/model", "owner/model/", "a/b.safetensors", f"{COMMIT}/typo"]
)
def test_a_mistyped_path_is_not_downloaded(downloads, path):
    with pytest.raises(FileNotFoundError, match="Hugging Face name"):
        fp8.load(path)
    assert not os.listdir(downloads)


@pytest.mark.parametrize("keep", [0, 4, 40, -1])
def test_truncated_shard_fails_before_anything_is_read(folder, monkeypatch, keep):
    (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:keep])
    monkeypatch.delattr(container.Tensor, "read")
    with pytest.raises(ValueError, match=f"{SECOND} is truncated"):
        fp8.load(folder)


def test_file_truncated_during_a_load(folder):
    tensor = container.read_header(folder / FIRST).tensors["a.weight"]
    os.truncate(folder / FIRST, tensor.offset + 1)
    with pytest.raises(ValueError, match=f"{FIRST} was truncated"):
        tensor.read()


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard(folder, indexed):
    (folder / SECOND).unlink()
    if not indexed:
        (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"{SECOND} is missing"):
        fp8.load(folder)


def test_a_name_that_promises_countless_shards(tmp_path):
    save_file({"a": scales(2)}, tmp_path / f"m-1-of-{10**15}.safetensors")
    with pytest.raises(FileNotFoundError, match="m-2-of-10+.safetensors is missing"):
        fp8.load(tmp_path)


def test_one_shard_does_not_load_without_its_scales(folder):
    with pytest.raises(ValueError, match=f"scale of 'a.weight'.* is in .*{SECOND}"):
        fp8.load(folder / FIRST)
    (folder / SECOND).unlink()
    with pytest.raises(ValueError, match=f"'a.weight'.*missing shard {SECOND}"):
        fp8.load(folder / FIRST)


def test_other_models_in_the_folder_do_not_matter(tmp_path):
    bare = {"a.weight": codes(4, 4)}
    save_file(bare, tmp_path / "plain.safetensors")
    save_file(bare | {"a.scale_weight": scales()}, tmp_path / "scaled.safetensors")
    (tmp_path / "broken.safetensors").touch()
    assert_same(fp8.load(tmp_path / "plain.safetensors"), bare)


@pytest.mark.parametrize("shard", ["../x", "a/../../x", "..\\x", "C:x", "{parent}/x"])
def test_index_that_points_outside(folder, shard):
    shutil.copy(folder / FIRST, folder.parent / "x")
    edit_index(folder, {"a.weight": shard.format(parent=folder.parent)})
    with pytest.raises(ValueError, match=f"{INDEX} points outside its folder"):
        fp8.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"b.weight": FIRST}, f"puts 'b.weight' in {FIRST}"), ({"a.weight": 3}, "gives 3")],
)
def test_wrong_index(folder, changes, message):
    edit_index(folder, changes)
    with pytest.raises(ValueError, match=f"{INDEX} {message}"):
        fp8.load(folder)


def test_files_that_are_not_checkpoints(folder, tmp_path):
    with pytest.raises(ValueError, match="config.json is not a safetensors index"):
        fp8.load(folder / "config.json")
    np.save(tmp_path / "weights.npy", scales(64))
    with pytest.raises(ValueError, match="weights.npy .*not a safetensors file"):
        fp8.load(tmp_path / "weights.npy")
    with pytest.raises(FileNotFoundError, match="has no .safetensors file"):
        fp8.load(tmp_path)
    (folder / "config.json").write_text('{"quantization_config": {')
    with pytest.raises(ValueError, match="config.json is not valid JSON"):
        fp8.load(folder)


def test_four_bit_floats(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0\0")
    with pytest.raises(ValueError, match="'w' in .*m.safetensors has dtype F4"):
        fp8.load(tmp_path)


@pytest.mark.parametrize("module", ["safetensors.numpy", "huggingface_hub", "tqdm.auto"])
def test_missing_extra(downloads, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"{module}: install the `checkpoints` extra"):
        fp8.save("copy.safetensors", fp8.load("owner/model"))


def test_progress_bar_only_on_long_loads(folder, capsys, monkeypatch):
    monkeypatch.setattr(loading, "_SECONDS_BEFORE_PROGRESS_BAR", 1000)
    fp8.load(folder)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(loading, "_SECONDS_BEFORE_PROGRESS_BAR", 0)
    fp8.load(folder)
    assert "Loading: 100%" in capsys.readouterr().err


def test_host_memory_is_the_result_and_less_than_a_shard(tmp_path):
    data = np.zeros((2048, 2048), codes().dtype)
    write(tmp_path, *({name: data, f"{name}_scale": scales(16, 16)} for name in "abcd"))
    fp8.load(tmp_path)  # Imports are not part of the peak.
    tracemalloc.start()
    loaded = fp8.load(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert data.nbytes <= peak <= sum(q.nbytes for q in loaded.values()) + data.nbytes


def test_arrays_outlive_the_file(folder, expected):
    loaded = fp8.load(folder)
    with (folder / FIRST).open("r+b") as stream:
        stream.write(bytes((folder / FIRST).stat().st_size))
    assert_same(loaded, expected)
