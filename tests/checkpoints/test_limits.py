"""Files far larger than any model's: refused past the limits, and linear below them."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_fp8 as fp8
from jax_fp8._src.checkpoints import json_files, limits
from tests.support import run_python
from tests.support.checkpoint_files import (
    INDEX,
    assert_same,
    codes,
    quantization,
    scales,
    with_header,
    write,
)

WEIGHT, SCALE = codes(2, 2), scales()


def write_header(file, text, data=b""):
    file.write_bytes(len(text).to_bytes(8, "little") + text.encode() + data)
    return file


def empty_tensors(count):
    record = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    return "{" + ",".join(f'"{i}":{record}' for i in range(count)) + "}"


def nested(depth):
    return "[" * depth + "]" * depth


def test_too_many_tensors_are_refused_unparsed(tmp_path, monkeypatch):
    file = write_header(tmp_path / "many.safetensors", empty_tensors(limits.TENSORS + 1))
    monkeypatch.delattr(json_files, "parse")
    with pytest.raises(ValueError, match="many.safetensors has 500,001 tensors.*limit is 500,000"):
        fp8.load(file)


def test_files_that_are_too_long_are_refused_unread(tmp_path):
    write(tmp_path, {"a": SCALE})
    with (tmp_path / "config.json").open("wb") as stream:
        stream.truncate(limits.JSON_BYTES + 1)
    with pytest.raises(ValueError, match="config.json has 268,435,457 bytes"):
        fp8.load(tmp_path)
    with (tmp_path / "model.safetensors").open("wb") as stream:
        stream.write((limits.HEADER_BYTES + 1).to_bytes(8, "little"))
        stream.truncate(2 * limits.HEADER_BYTES)
    with pytest.raises(ValueError, match="model.safetensors has 100,000,001 bytes of header"):
        fp8.load(tmp_path)


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 200_000])
@pytest.mark.parametrize(
    "place",
    [
        "config.json",
        INDEX,
        "header",
        "comfy_quant",
        "torchao",
        "quantization_config",
        "_quantization_metadata",
        "jax_fp8.arrays",
        "jax_fp8.tree",
    ],
)
def test_deep_json(tmp_path, place, depth):
    text, tensors, header = nested(depth), {"a.weight": WEIGHT, "a.weight_scale": SCALE}, {}
    if place == "comfy_quant":
        tensors["a.comfy_quant"] = np.frombuffer(text.encode(), np.uint8)
    elif place == "torchao":
        header = {"tensor_names": "[]", "a.weight": f'{{"_type": {text}}}'}
    elif place.startswith("jax_fp8"):
        header = {"jax_fp8.version": "2", "jax_fp8.arrays": "{}", place: text}
    elif "quantization" in place:
        header = {place: text}
    write(tmp_path, tensors, save=with_header(header))
    if place == "header":
        write_header(tmp_path / "model.safetensors", text)
    elif place.endswith(".json"):
        (tmp_path / place).write_text(text)
    file = place if place.endswith(".json") else "model.safetensors"
    with pytest.raises(ValueError, match=f"{file}.*nests past the limit of 256 levels"):
        fp8.load(tmp_path)


def test_json_at_the_limit(tmp_path):
    write(tmp_path, {"a": SCALE})
    (tmp_path / "config.json").write_text(f'{{"a": {nested(limits.NESTING - 1)}}}')
    assert list(fp8.load(tmp_path)) == ["a"]


def test_deep_json_is_refused_unparsed(tmp_path, monkeypatch):
    text = f'{empty_tensors(3)[:-1]}, "last": {nested(limits.NESTING)}}}'
    monkeypatch.delattr(json, "loads")
    with pytest.raises(ValueError, match="late.safetensors.*nests past the limit"):
        fp8.load(write_header(tmp_path / "late.safetensors", text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("before", ["", '"', "\\", '\\"', "é孛∢"])
def test_brackets_in_strings_do_not_nest(before, encoding):
    def parsed(value):
        return json_files.parse(json.dumps(value, ensure_ascii=False).encode(encoding))

    shallow = [before, before + "[{" * limits.NESTING]
    assert parsed(shallow) == shallow
    with pytest.raises(ValueError, match="nests past the limit"):
        parsed([before, before + "]}" * limits.NESTING, json.loads(nested(limits.NESTING))])


def test_too_many_different_blocks(tmp_path):
    groups = {size: {"weights": {"group_size": size}} for size in range(1, limits.BLOCKS + 2)}
    write(tmp_path, {"a": SCALE}, config=quantization("compressed-tensors", config_groups=groups))
    with pytest.raises(ValueError, match="config.json.*65 different blocks"):
        fp8.load(tmp_path)


def test_save_writes_nothing_that_load_would_refuse(tmp_path, monkeypatch):
    file, tree = tmp_path / "model.safetensors", SCALE
    for _ in range(120):
        tree = {("a", 1): tree}
    fp8.save(file, tree)
    with pytest.raises(ValueError, match="more than 120 levels"):
        fp8.save(file, [tree])
    monkeypatch.setattr(limits, "TENSORS", 2)
    with pytest.raises(ValueError, match="model.safetensors has 3 tensors"):
        fp8.save(file, [SCALE] * 3)
    assert_same(fp8.load(file), tree)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"shape": [3]}, "has 2 bytes, and its shape needs 3"),
        ({"shape": [-2]}, "malformed"),
        ({"shape": [2.0]}, "malformed"),
        ({"shape": [2] + [1] * 64}, "malformed"),
        ({"dtype": "WORD"}, "dtype 'WORD' is unknown"),
        ({"dtype": None}, "TypeError"),
        ({"data_offsets": [1, 3]}, "does not begin where"),
        ({"shape": [1], "data_offsets": [0, 1]}, "its header describes"),
    ],
)
def test_a_damaged_header(tmp_path, record, cause):
    text = json.dumps({"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]} | record})
    with pytest.raises(ValueError, match=f"m.safetensors is truncated, or is not.*{cause}"):
        fp8.load(write_header(tmp_path / "m.safetensors", text, b"12"))


def letters(number):
    return "".join(chr(97 + int(digit)) for digit in str(number))


# For a size: the tensors, and whether they load.
SHAPES = {
    "a table in many shards": lambda n: (
        {f"t.shard_{i}.weight": WEIGHT for i in range(n)} | {"t.weight_scale": scales(2 * n, 1)},
        True,
    ),
    "many weights": lambda n: (
        {f"{i}.weight{end}": x for i in range(n) for end, x in [("", WEIGHT), ("_scale", SCALE)]},
        True,
    ),
    "many bare weights and other scales": lambda n: (
        {f"w{i}": WEIGHT for i in range(n)} | {f"x{i}scale": SCALE for i in range(n)},
        True,
    ),
    "many kinds of stray scale": lambda n: (
        {f"{letters(i // 2)}.{i % 2}.weight_scale": SCALE for i in range(n)} | {"b": SCALE},
        False,
    ),
}


def calls_to_load(folder, loads):
    """Python's calls stand for time, and do not depend on the machine's load."""
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        fp8.load(folder, include=[] if loads else None)
        assert loads
    except ValueError:
        assert not loads
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_planning_is_linear(tmp_path, shape):
    counts = []
    for size in 100, 100, 800:  # The first run also imports.
        tensors, loads = SHAPES[shape](size)
        counts.append(calls_to_load(write(tmp_path, tensors), loads))
    assert counts[2] <= 8.5 * counts[1]


def test_a_long_name_takes_linear_memory(tmp_path):
    name = "a." * 10_000 + "weight_scale"
    write(tmp_path, {name: SCALE})
    tracemalloc.start()
    with pytest.raises(ValueError, match="pairs with no FP8 weight"):
        fp8.load(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * len(name)


CAPPED = """
import resource, sys, jax, psutil, tqdm.auto, jax_fp8 as fp8
jax.device_put(0).block_until_ready()
cap = psutil.Process().memory_info().data + (512 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(len(fp8.load(path)))
    except ValueError:
        print("refused")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_cap_on_memory(tmp_path):
    save_file({"a." * 500_000 + "weight_scale": SCALE}, tmp_path / "name")
    write_header(tmp_path / "deep", nested(200_000))
    write_header(tmp_path / "million", empty_tensors(1_000_000))
    write_header(tmp_path / "many", empty_tensors(10_000))
    save_file(SHAPES["a table in many shards"](5000)[0], tmp_path / "table")
    files = [tmp_path / name for name in ("name", "deep", "million", "many", "table")]
    output = run_python("-c", CAPPED, *files).stdout
    assert output.split() == ["refused", "refused", "refused", "10000", "5000"]
