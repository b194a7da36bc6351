"""The examples in the demo's own environment, which has a new user's versions of everything.

`make test-examples` runs it. The file's name keeps it out of `make test`.
"""

import os
import re
import subprocess

import numpy as np
import pytest

from examples import gpt2, llama_model
from jax_fp8 import _native
from tests.support import E4M3FN
from tests.support.checkpoint_files import quantization, write
from tests.support.manual import ROOT
from tests.support.tiny_models import SETTINGS, write_byte_tokenizer, write_chat_model, write_gpt2

pytestmark = pytest.mark.demo


def run(*args, check=True):
    process = subprocess.run(
        [os.environ["DEMO_PYTHON"], *map(str, args)],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0 or not check, process.stderr
    return process


@pytest.fixture
def folder(tmp_path):
    write_byte_tokenizer(tmp_path)
    return tmp_path


def test_it_has_only_what_the_demo_uses():
    code = """
import importlib.util, jax_fp8
print([name for name in ('flax', 'torch', 'pytest') if importlib.util.find_spec(name)])
print([name for name, usable in jax_fp8._native.cpu_levels() if usable])
"""
    levels = [name for name, usable in _native.cpu_levels() if usable and "-model" not in name]
    assert run("-c", code).stdout.splitlines() == ["[]", str(levels)]


def test_gpt2(folder):
    write_gpt2(folder)

    output = run("-m", "examples.gpt2", "--model", folder, "--tokens=2", "--rounds=1").stdout

    assert len(re.findall(rf"FP8 writes: .{gpt2.PROMPT}", output)) == 2
    assert f"{_native.cpu_level()} stream_kn" in output


def test_gpt2_names_a_missing_file(folder):
    process = run("-m", "examples.gpt2", "--model", folder, check=False)
    assert process.returncode == 1 and re.fullmatch(r"error: .*config.json'\n", process.stderr)


def test_llama(folder):
    settings = SETTINGS | {"tie_word_embeddings": True}
    weights, scales = llama_model.random_tensors(settings), {}
    for name in [name for name in weights if "_proj" in name]:
        weights[name] = (weights[name] * 64).astype(E4M3FN)
        scales[name + "_scale"] = np.float32([1 / 64])
    write(folder, weights, scales, config=settings | quantization())

    process = run("-m", "examples.llama", folder, "--prompt", "Hello there", "--tokens=3")

    assert "7 in FP8" in process.stderr
    assert process.stdout.startswith("Hello there") and process.stdout != "Hello there\n"


def test_chat(tmp_path):
    process = run(
        "-m", "examples.llama", write_chat_model(tmp_path), "--chat", "--prompt=Hi", "--tokens=3"
    )
    assert "8 in FP8" in process.stderr and "tokens a second" in process.stderr
