"""Plans for an H100, which need no GPU."""

import pytest
from jax import ShapeDtypeStruct as Spec

from jax_fp8._native import cuda as backend
from tests.support.cuda_cases import (
    BF16,
    E4M3,
    E4M3UZ,
    E8M0,
    F32,
    gemm_case,
    quantize_case,
    reduce_case,
)
from tests.support.cuda_shapes import BLOCKS, ROWS, TILES, experts, linear, side


def plan(case):
    return backend.plan(case.request.describe(), "wgmma", 90, 132)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (linear(4096, 7168, [E4M3, ROWS], [E4M3, ROWS]), "wgmma 256x256 fast"),
        (linear(4096, 7168, [E4M3, TILES], [E4M3, BLOCKS]), "wgmma 256x256 promoted"),
        (linear(4096, 7168, [E4M3], [E4M3], precision="HIGH"), "wgmma 256x256 promoted"),
        (
            linear(256, 7168, [E4M3], [E4M3], precision="ANY_F8_ANY_F8_F32"),
            "wgmma 256x128 promoted",
        ),
        (linear(64, 7168, [E4M3], [E4M3]), "wgmma 128x64 fast"),
        (linear(4096, 7168, [E4M3], [E4M3], precision="F32_F32_F32"), "mma 64x128 split 1"),
        (linear(4096, 7168, [E4M3UZ], [E4M3]), "mma 64x128 split 1"),
        (linear(4096, 7168, [E4M3, (1, 32), E8M0], [E4M3]), "mma 64x128 split 1"),
        (linear(1, 14336, [BF16], [E4M3, ROWS]), "mma 8x16 split 4"),
        (linear(16, 14336, [E4M3, ROWS], [E4M3, ROWS]), "mma 16x32 split 8"),
        (experts(16384, [E4M3, TILES]), "wgmma 128x256 promoted"),
        (experts(8, [E4M3, TILES]), "mma 8x16 split 4"),
    ],
)
def test_products_choose_their_kernel_and_need_no_workspace(case, name):
    assert (plan(case)["name"], plan(case)["workspace_bytes"]) == (name, 0)


def test_wgmma_is_persistent():
    ((_, blocks, _, _),) = plan(linear(8192, 8192, [E4M3], [E4M3]))["launches"]
    assert blocks == 132


def test_a_reduction_of_any_size_has_a_small_workspace():
    assert plan(reduce_case(Spec((2**36,), E4M3), "sum", (0,)))["workspace_bytes"] == 4 * 4 * 132


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (linear(64, 64, [BF16], [F32]), "neither operand is FP8"),
        (linear(64, 64, [E4M3, (0, 1)], [E4M3]), "block along K is not a multiple of 16"),
        (gemm_case(side("mk", (2**31, 16), E4M3), side("nk", (8, 16), E4M3)), "more than 2^31"),
        (quantize_case(Spec((4, 0), F32), E4M3, ROWS), "blocks are empty"),
    ],
)
def test_a_declined_call_has_a_reason(case, reason):
    assert reason in plan(case)["declined"]
