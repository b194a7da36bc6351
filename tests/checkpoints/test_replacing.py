"""A `save` that meets a `load`, a link, another user's file, or its own death."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import jax_fp8 as fp8
from jax_fp8._src.checkpoints import container, drafts, shards
from tests.support import random_fp8, run_python
from tests.support.checkpoint_files import assert_same, scales, write


def version(number):
    """Versions differ in their values and in where each tensor lies."""
    return {f"layer{i}": np.full(100 + number, number, np.float32) for i in range(8)}


def export(folder, tree, dtype="float32"):
    config = {"model_type": "llama", "dtype": dtype}
    fp8.save(folder, tree, format="compressed-tensors", config=config)


@pytest.fixture
def file(tmp_path):
    fp8.save(tmp_path / "model.safetensors", version(1))
    return tmp_path / "model.safetensors"


@pytest.fixture
def before_each_read(monkeypatch):
    def install(action):
        read = container.Tensor.read
        monkeypatch.setattr(container.Tensor, "read", lambda t: (action(), read(t))[1])

    return install


def test_a_load_keeps_the_version_that_it_began_with(file, before_each_read):
    before_each_read(lambda: fp8.save(file, version(2)))
    assert_same(fp8.load(file), version(1))
    assert_same(fp8.load(file), version(2))


def test_loads_that_race_with_saves(file):
    stop, seen = threading.Event(), set()

    def keep_saving():
        while not stop.is_set():
            for number in 2, 1:
                fp8.save(file, version(number))

    saver = threading.Thread(target=keep_saving)
    saver.start()
    try:
        for count in range(5000):
            loaded = fp8.load(file)
            seen.add(number := int(loaded["layer0"][0]))
            assert_same(loaded, version(number))
            if count >= 100 and len(seen) == 2:
                break
    finally:
        stop.set()
        saver.join()
    assert seen == {1, 2}


def test_a_load_between_an_exports_two_files(tmp_path, monkeypatch):
    old = {"fc.weight": random_fp8(0, (256, 256), (128, 128))}
    export(tmp_path, old)
    replace, between = Path.replace, []

    def watched(source, target):
        if target.name == "model.safetensors":
            between.append(fp8.load(tmp_path))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    export(tmp_path, {"fc.weight": random_fp8(1, (256, 256), (1, None))}, "float16")
    assert_same(between, [old])
    assert fp8.load(tmp_path)["fc.weight"].dtype == np.float16


def test_a_file_that_is_overwritten_in_place_is_an_error(file, tmp_path, before_each_read):
    fp8.save(tmp_path / "other", version(2))
    before_each_read(lambda: shutil.copyfile(tmp_path / "other", file))
    with pytest.raises(OSError, match="model.safetensors changed while it was being read"):
        fp8.load(file)


def test_shards_past_those_that_stay_open(tmp_path, before_each_read):
    count = shards._MOST_OPEN + 1
    tensors = [{f"w{i}": scales(2) + i} for i in range(count)]
    assert_same(fp8.load(write(tmp_path, *tensors)), {k: v for t in tensors for k, v in t.items()})
    last = max(tmp_path.glob("*.safetensors"))
    before_each_read(lambda: fp8.save(last, version(1)))
    with pytest.raises(OSError, match=f"{last.name} changed"):
        fp8.load(tmp_path)


def test_a_load_closes_its_files(file):
    psutil = pytest.importorskip("psutil")
    for arguments in {}, {"include": "absent"}:
        with contextlib.suppress(ValueError):
            fp8.load(file, **arguments)
        assert str(file) not in [each.path for each in psutil.Process().open_files()]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(file, tmp_path, exists):
    (tmp_path / "links").mkdir()
    link = tmp_path / "links" / "latest"
    link.symlink_to(f"../{file.name}")
    if not exists:
        file.unlink()
    fp8.save(link, version(2))
    assert link.is_symlink() and os.listdir(link.parent) == ["latest"]
    assert_same(fp8.load(file), version(2))


def test_an_exports_links_are_followed(tmp_path):
    real, links, alias = tmp_path / "real", tmp_path / "links", tmp_path / "alias"
    alias.symlink_to(real)
    export(alias, {"old.fc.weight": random_fp8(0, (8, 8))})
    links.mkdir()
    for each in real.iterdir():
        (links / each.name).symlink_to(each)
    export(links, {"new.fc.weight": random_fp8(0, (8, 8))}, "float16")
    assert all(each.is_symlink() for each in (alias, *links.iterdir()))
    assert list(fp8.load(real)) == ["new.fc.weight"]
    assert json.loads((real / "config.json").read_text())["dtype"] == "float16"


def test_a_pipe_is_refused(tmp_path):
    pipe = tmp_path / "model.safetensors"
    os.mkfifo(pipe)
    for action in (
        lambda: fp8.save(pipe, version(1)),
        lambda: export(tmp_path, {"fc.weight": random_fp8(0, (8, 8))}),
        lambda: fp8.load(pipe),
    ):
        with pytest.raises(OSError, match="model.safetensors is not a regular file"):
            action()
    assert pipe.is_fifo() and os.listdir(tmp_path) == [pipe.name]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_stays(file, tmp_path):
    tree = {"fc.weight": random_fp8(0, (8, 8))}
    export(tmp_path / "out", tree)
    files = [file, *(tmp_path / "out").iterdir()]
    for each in files:
        os.chown(each, 1234, 4321)
    fp8.save(file, tree)
    export(tmp_path / "out", tree)
    assert {(each.stat().st_uid, each.stat().st_gid) for each in files} == {(1234, 4321)}


KILLED = """
import os, signal, sys, numpy as np, jax_fp8 as fp8
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
fp8.save(sys.argv[1], {"w": np.ones(1000)})
"""


def test_the_next_save_removes_what_a_killed_one_left(file, tmp_path, monkeypatch):
    assert run_python("-c", KILLED, file, check=False).returncode == -signal.SIGKILL
    (left,) = tmp_path.glob(".*")
    assert_same(fp8.load(tmp_path), version(1))
    # The same from another machine, which may still be writing it.
    foreign = shutil.copytree(left, tmp_path / f"{drafts._PREFIX}elsewhere")
    notes = tmp_path / ".jax_fp8-notes"
    notes.mkdir()

    fp8.save(tmp_path / "other.safetensors", version(2))
    assert set(tmp_path.glob(".*")) == {foreign, notes}
    later = time.time() + drafts._ABANDONED_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    fp8.save(file, version(2))
    assert set(tmp_path.glob(".*")) == {notes}


def test_a_save_leaves_a_running_one_alone(file, tmp_path, monkeypatch):
    fsync, pending = os.fsync, [tmp_path / "other.safetensors"]

    def save_another(descriptor):
        if pending:
            fp8.save(pending.pop(), version(3))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", save_another)
    fp8.save(file, version(2))
    assert_same(fp8.load(file), version(2))
    assert sorted(os.listdir(tmp_path)) == [file.name, "other.safetensors"]
