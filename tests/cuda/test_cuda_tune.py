"""`python -m jax_fp8 tune` on the model, and what `auto` makes of its verdict."""

import codecs
import dataclasses
import re
import sys
from hashlib import sha256
from pathlib import Path

import jax
import pytest

import jax_fp8 as fp8
from jax_fp8.__main__ import main
from jax_fp8._native import cuda as backend
from jax_fp8._src.cuda_tuning import advice, command
from jax_fp8._src.cuda_tuning.process import Child
from jax_fp8._src.cuda_tuning.steps import Decoding, Sizes, Training
from jax_fp8._src.cuda_tuning.trials import (
    BLOCKS,
    ROWS,
    TILES,
    TRIALS,
    Product,
    Quantization,
    Reduction,
)
from jax_fp8._src.explain import runners
from jax_fp8._src.native import cuda, verdict
from jax_fp8._src.native.verdict import Finding, Verdict
from tests.support import BF16, E4M3FN, F32

MMA = Product("mma", (5,), None, ROWS, n=16, k=64)
MMA_CLASS = "mma: bf16 by FP8, row scales, 2 to 32 rows, small"
BLOCKWISE = Product("cublaslt", (40, 35), TILES, BLOCKS, n=32, k=256)
REDUCE = Reduction("max", ROWS, (8, 64))


@pytest.fixture
def gpu(model, monkeypatch, tmp_path):
    """The model under `auto`, with a cache of its own. Calling this is a new process's start."""
    monkeypatch.delenv("JAX_FP8_CUDA")
    monkeypatch.setenv("JAX_FP8_CUDA_CACHE", str(tmp_path))
    monkeypatch.chdir(Path(__file__).parents[2])

    def restart():
        cuda.configure(model.path, model.find, model.find)

    restart()
    return restart


def child(model, fault="none"):
    return sys.executable, "-m", "tests.cuda.tune_child", model.path, fault


def tune(*args, steps=(), **options):
    return command.tune(*args, steps=steps, **options)


def kernel_of(trial):
    op, args = trial.cases()[0]
    return op.kernel("cuda", args)


def save(*findings, **changes):
    cuda.verdict_folder().mkdir(exist_ok=True)
    machine = dataclasses.replace(cuda.machine(), **changes)
    return verdict.save(cuda.verdict_folder(), Verdict(machine, findings))


def timed(shape_class, speed):
    return Finding(shape_class, "mma", "", 1.0, speed, 1.0)


@pytest.mark.slow
def test_right_and_fast_kernels_are_used(model, gpu, capsys):
    trials = [
        Product("wgmma", (40, 34), TILES, BLOCKS, n=32, k=128, experts=2),
        dataclasses.replace(MMA, rows=(5, 9), k_major_rhs=True),
        Reduction("sum", (None, 1), (16, 32)),
        Quantization((8, 1), (1, 0), (16, 32)),
        BLOCKWISE,
    ]
    assert [kernel_of(each) for each in trials] == [None] * 5
    assert tune(trials, child(model)) == 0
    table, progress = capsys.readouterr()
    assert "[4/5] quantize: bf16 to FP8, tiles along columns, transposed, small: right" in progress
    assert "Model, 4 SMs; libmodel.so for CUDA 13.0; NVRTC 13.0" in table
    assert len(re.findall(r"(\| +[\d.]+ +){3}\| used +\|\n", table)) == 5
    gpu()
    assert [kernel_of(each).split()[0] for each in trials] == [each.family for each in trials]
    assert kernel_of(MMA) is None  # Its class was not tried.


@pytest.mark.slow
def test_the_report_ends_with_whole_steps(model, gpu, capsys):
    sizes = Sizes(128, 256, 1)
    steps = Training("rowwise", 64, sizes), Decoding(2, 16, 1, sizes), Training("unknown", 8, sizes)
    assert tune([REDUCE], child(model), steps=steps) == 1
    *_, training, decoding, failed = capsys.readouterr().out.splitlines()
    for line, name in (training, "Gradients"), (decoding, "Decoding"):
        assert name in line and 0.01 < float(line.split("|")[-2]) < 0.1
    assert "failed: unknown recipe" in failed


@pytest.mark.parametrize(("visible", "seen"), [(None, "1"), ("GPU-a,GPU-b", "GPU-b"), ("3", "")])
def test_a_child_sees_only_the_chosen_gpu(monkeypatch, visible, seen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    script = "import os, sys; sys.exit('<' + os.getenv('CUDA_VISIBLE_DEVICES') + '>')"
    assert f"<{seen}>" in Child([sys.executable, "-c", script], 1).ask(None, 60)["fault"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("wrong", r"wrong: up to \d+ of 5 by 16"),
        ("race", "wrong: .* in 1 of 6 runs"),
        ("error", "failed: .*outside every buffer"),
        ("slow", r"0\.\d\d +\| not faster"),
    ],
)
def test_a_planted_fault_keeps_its_kernel_out(model, gpu, capsys, fault, outcome):
    assert tune([MMA], child(model, fault)) == (fault != "slow")
    assert re.search(outcome, capsys.readouterr().out)
    gpu()
    assert len(cuda.saved_verdict().findings) == 1 and kernel_of(MMA) is None


@pytest.mark.slow
def test_a_crash_is_a_verdict_and_the_next_trial_runs(model, gpu, capsys):
    save(timed(MMA_CLASS, 2))  # The new verdict replaces this one.
    assert tune([MMA, REDUCE], child(model, "crash")) == 1
    assert re.search("crashed: .*, while checking", capsys.readouterr().out)
    gpu()
    assert kernel_of(MMA) is None and kernel_of(REDUCE).startswith("reduce")


@pytest.mark.slow
def test_a_hang_is_a_verdict(model, gpu, capsys):
    assert tune([MMA], child(model, "hang"), time_limit=15) == 1
    assert "hung: no answer in 15 s, while checking" in capsys.readouterr().out
    gpu()
    assert len(cuda.saved_verdict().findings) == 1 and kernel_of(MMA) is None


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="it would tune this GPU")
def test_with_no_gpu_it_says_so_and_saves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_FP8_CUDA_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="JAX has no CUDA GPU"):
        main(["tune"])
    assert not list(tmp_path.iterdir())


def test_it_refuses_at_once_what_cannot_work(monkeypatch, capsys):
    monkeypatch.setenv("JAX_FP8_CUDA_CACHE", "")
    with pytest.raises(SystemExit, match="JAX_FP8_CUDA_CACHE is empty"):
        main(["tune"])
    with pytest.raises(SystemExit):
        main(["tune", "--time-limit", "0"])
    assert "must be positive" in capsys.readouterr().err


def test_each_trial_has_a_class_of_its_own_and_checks_only_that():
    classes = [{t.shape_class(90, 132, i) for i in range(len(t.cases()))} for t in TRIALS]
    assert all(len(each) == 1 for each in classes)
    names = [each.pop() for each in classes]
    assert len(set(names)) == len(TRIALS) and not any("small" in name for name in names)
    assert [name.partition(":")[0] for name in names] == [each.family for each in TRIALS]
    assert {each.family for each in TRIALS if not each.shape_class(100, 148)} == {
        "cublaslt",
        "wgmma",
    }


def test_a_kernel_must_win_by_the_margin(gpu):
    for speed, used in (1.04, False), (1.06, True):
        save(timed(MMA_CLASS, speed))
        gpu()
        assert (kernel_of(MMA) is not None) == used


def test_a_named_family_ignores_the_verdict(gpu, monkeypatch):
    save(timed(MMA_CLASS, 0.5))
    monkeypatch.setenv("JAX_FP8_CUDA", "mma")
    assert kernel_of(MMA).startswith("mma")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("gpu", "this GPU has no verdict"),
        ("driver", "stale, as the driver changed"),
        ("nvrtc", "stale, as the NVRTC changed"),
        ("cublaslt", "stale, as the cuBLASLt changed"),
        ("kernels", "stale, as the kernels changed"),
    ],
)
def test_another_machines_verdict_is_not_used(gpu, change, reason):
    save(timed(MMA_CLASS, 2), **{change: "another"})
    assert kernel_of(MMA) is None
    assert reason in advice.on_machine() and "tune` would try" in advice.on_machine()


def test_a_verdict_does_not_cover_unlike_gpus(model, gpu):
    save(timed(MMA_CLASS, 2))
    model.controls.second_multiprocessors = 8
    assert kernel_of(MMA) is None and "CUDA_VISIBLE_DEVICES" in advice.on_machine()


def test_a_damaged_verdict_is_not_used(gpu):
    path = save(timed(MMA_CLASS, 2))
    whole = path.read_bytes()
    for damaged in (
        b"",
        whole[:-40],
        b"[1]",
        b"null",
        b"\xff\x00\xfe",
        whole.replace(b"seconds", b"minutes"),
    ):
        path.write_bytes(damaged)
        gpu()
        assert kernel_of(MMA) is None and "is damaged" in advice.on_machine()
    path.write_bytes(codecs.BOM_UTF8 + whole.replace(b"\n", b"\r\n"))
    gpu()
    assert kernel_of(MMA) and "run in 1 of 1 classes" in advice.on_machine()


def test_the_digest_covers_every_kernel_and_planner():
    folder = Path(__file__).parents[2] / "ffi" / "cuda"
    patterns = "*.cc", "*.h", "../*_problem.cc", "../index_map.h"
    planners = [path for pattern in patterns for path in folder.glob(pattern)]
    digest = ""
    for path in (*sorted(folder.glob("kernels/*")), *sorted(planners)):
        digest = sha256((digest + sha256(path.read_bytes()).hexdigest()).encode()).hexdigest()
    assert backend.source_digest() == digest


def test_the_faster_of_two_families_is_used(gpu):
    shapes = "FP8 by FP8, block scales, 33 to 1024 rows, small"
    for seconds, family in (0.9, "cublaslt"), (1.1, "wgmma"):
        save(Finding(f"cublaslt: {shapes}", "", "", seconds, 2, 2), timed(f"wgmma: {shapes}", 2))
        gpu()
        assert kernel_of(BLOCKWISE).startswith(family)


def test_explain_says_what_tune_could_gain_or_what_it_found(gpu, monkeypatch):
    monkeypatch.setattr(runners, "_platform", lambda: "cuda")

    def reason(n=4096):
        def layer(x, codes, scale):
            return x @ (codes.astype(BF16) * scale.astype(BF16)).T

        shapes = ((1, 1024), BF16), ((n, 1024), E4M3FN), ((n, 1), F32)
        gpu()
        return fp8.explain(layer)(*(jax.ShapeDtypeStruct(*each) for each in shapes)).dots[0].reason

    assert "no verdict, and `python -m jax_fp8 tune` would use `mma 8x16" in reason()
    assert "tune" not in reason(n=8)  # No trial is that small.
    shape_class = "mma: bf16 by FP8, row scales, 1 row"
    save(timed(shape_class, 0.8))
    assert re.search("measured `mma 8x16.*` at 0.80 times its speed", reason())
    save(Finding(shape_class, fault="hung"))
    assert re.search(r"found a fault in `mma 8x16.*` \(hung\)", reason())
