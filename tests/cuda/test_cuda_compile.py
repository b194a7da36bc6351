"""NVRTC compiles real models' kernels for each architecture, with no GPU and no spill."""

import re
import sys

import pytest
from jax import ShapeDtypeStruct as Spec

from jax_fp8._native import cuda as backend
from jax_fp8._src.cuda_tuning.trials import TRIALS
from tests.support import E3M4
from tests.support.cuda_cases import (
    BF16,
    E4M3,
    E4M3UZ,
    E5M2,
    E8M0,
    EXACT_STEPS,
    F16,
    F32,
    INEXACT_STEPS,
    Case,
    gemm_case,
    quantize_case,
    reduce_case,
)
from tests.support.cuda_shapes import BLOCKS, ROWS, TILES, experts, linear, side
from tests.support.manual import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

MULTIPROCESSORS = {80: 108, 89: 128, 90: 132, 100: 148}
GELU = {
    "epilogue": "add acc s0; mul v0 c0; erf v1; add v2 c1; mul v0 v3; mul v4 c2; out v5; absmax v5",
    "constants": [0.70710678, 1, 0.5],
    "sides": [Spec((7168,), BF16)],
    "results": [E4M3, F32],
}


def every_step():
    steps = [*EXACT_STEPS, *INEXACT_STEPS]
    steps += [f"round_{name} s0" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "bf16", "f16")]
    count = len(steps)
    steps += [f"add v{i} v{count + i - 1}" for i in range(count - 1)]
    sides = [Spec((64, 64), F16), Spec((64,), E5M2)]
    epilogue = "; ".join([*steps, f"out v{len(steps) - 1}"])
    return linear(64, 64, [BF16], [E4M3], sides=sides, epilogue=epilogue)


WGMMA = {
    "row scales": linear(4096, 7168, [E4M3, ROWS], [E4M3, ROWS]),
    "block scales": linear(4096, 7168, [E4M3, TILES], [E4M3, BLOCKS]),
    "tiles on both sides": linear(4096, 7168, [E5M2, TILES], [E4M3, TILES]),
    "GELU": linear(4096, 7168, [E4M3, ROWS], [E4M3, ROWS], **GELU),
    "promoted GELU": linear(4096, 7168, [E4M3, TILES], [E4M3, BLOCKS], **GELU),
    "experts": experts(16384, [E4M3, TILES]),
}
EVERYWHERE = {
    "one row": ("mma", linear(1, 14336, [BF16], [E4M3, ROWS])),
    "many rows": ("mma", linear(4096, 7168, [BF16], [E4M3, ROWS], **GELU)),
    "row max": ("reduce", reduce_case(Spec((8192, 8192), E4M3), "minmax", ROWS)),
    "row scales": ("quantize", quantize_case(Spec((8192, 8192), BF16), E4M3, ROWS)),
}
ON_HOPPER = {
    "16 rows": ("mma", linear(16, 14336, [BF16], [E4M3, ROWS])),
    "f32": ("mma", linear(512, 4096, [F32], [E5M2, BLOCKS], precision="HIGHEST")),
    "FNUZ": ("mma", linear(512, 4096, [E4M3UZ, TILES], [E4M3UZ, BLOCKS])),
    "MXFP8": ("mma", linear(512, 4096, [E4M3, (1, 32), E8M0], [E4M3, (1, 32), E8M0])),
    "as stored": ("mma", gemm_case(side("mk", (8, 4096), BF16), side("kn", (4096, 4096), E4M3))),
    "experts": ("mma", experts(2048, [BF16])),
    "every step": ("mma", every_step()),
    "column sums": ("reduce", reduce_case(Spec((8192, 8192), E4M3), "sum", (0, 1))),
    "past 32 bits": ("reduce", reduce_case(Spec((2**36 + 16,), E4M3), "max", (0,))),
    "one scale": ("quantize", quantize_case(Spec((8192, 8192), F32), E5M2, (0, 0))),
    "transposed": (
        "quantize",
        quantize_case(Spec((8192, 8192), BF16), E4M3, TILES, transposed=True),
    ),
}


def compile_log(family, case, architecture):
    choice = family if family == "cublaslt" else "wgmma" if architecture == 90 else "mma"
    plan = backend.plan(
        case.request.describe(), choice, architecture, MULTIPROCESSORS[architecture]
    )
    assert plan["name"].startswith(family)
    log = backend.compile(plan["source"], architecture)
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert set(spills) == {"0"}, log
    # ptxas only remarks on it when it has to serialize wgmma or ignore setmaxnreg.
    assert "Performance Loss" not in log and "warning" not in log, log
    for entry, *_ in plan["launches"]:
        assert f"entry function '{entry}'" in log
    return log


@pytest.mark.parametrize("name", WGMMA)
def test_wgmma(name):
    # With fewer, the math warps would wait for ever for the registers that they ask for.
    assert "Used 168 registers" in compile_log("wgmma", WGMMA[name], 90)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MULTIPROCESSORS)
@pytest.mark.parametrize("name", EVERYWHERE)
def test_each_family_on_each_architecture(name, architecture):
    compile_log(*EVERYWHERE[name], architecture)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_HOPPER)
def test_variants(name):
    compile_log(*ON_HOPPER[name], 90)


@pytest.mark.slow
@pytest.mark.parametrize(
    "trial",
    [each for each in TRIALS if each.family != "cudnn"],
    ids=lambda trial: trial.shape_class(90, 132),
)
def test_the_kernels_that_tune_times(trial):
    op, args = trial.cases()[0]
    compile_log(trial.family, Case(op.requests(None, args)[0], []), 90)


def test_no_array_of_structs_has_two_dimensions():
    """NVRTC would construct only its first row, where the model's compiler constructs them all."""
    # FourSums has nothing to construct.
    pattern = r"\b(?!FourSums)[A-Z]\w+(?:<.*>)? \w+\[[^]]+]\[|using \w+ = [A-Z].*];"
    assert re.search(pattern, "Extremes found[2][kSets];")
    assert re.search(pattern, "using Slice = Codes<kType, 4>[kRows];")
    files = list((ROOT / "ffi/cuda/kernels").iterdir())
    assert files and not [line for path in files for line in re.findall(pattern, path.read_text())]


def test_e3m4_is_declined_by_name():
    for case in (
        linear(16, 4096, [BF16], [E3M4, ROWS]),
        linear(64, 64, [BF16], [E4M3], epilogue="round_e3m4 acc; out v0"),
        reduce_case(Spec((64, 64), E3M4), "max", ROWS),
        quantize_case(Spec((64, 64), BF16), E3M4, ROWS),
    ):
        plan = backend.plan(case.request.describe(), "wgmma", 90, 132)
        assert plan == {"declined": "no GPU multiplies e3m4; quantize to e4m3fn for a GPU"}


def test_a_failed_compile_shows_the_log():
    with pytest.raises(RuntimeError, match=r'(?s)for sm_90.*identifier "absent" is undefined'):
        backend.compile("int x = absent;", 90)


@pytest.mark.parametrize(
    "case",
    [
        linear(16, 14336, [BF16], [E4M3, BLOCKS]),
        linear(32, 14336, [E4M3, TILES], [E4M3, BLOCKS]),
        linear(31, 14336, [BF16], [E4M3, BLOCKS]),
        experts(64 * 32, [BF16]),
    ],
)
def test_few_rows_leave_room_for_16_warps(case):
    (registers,) = re.findall(r"Used (\d+) registers", compile_log("mma", case, 90))
    assert int(registers) <= 2**16 // (16 * 32)
