"""The model notices the faults that it is there to find."""

import jax
import numpy as np
import pytest

from tests.support.cuda_cases import E4M3, gemm_case, operand, product

# "blocks" and "tiles" are `wgmma` too: with block scales, and with many short tiles.
SHAPES = {
    "wgmma": (250, 500, 1296),
    "blocks": (250, 500, 1296),
    "tiles": (40, 4000, 16),
    "mma": (5, 21, 4096),
}
SCALES = {"wgmma": (1, 0), "blocks": (1, 128), "tiles": (1, 0), "mma": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "find", "replacement", "symptom"),
    [
        ("wgmma", "ring.wait_until_drained();", "", "too many arrivals|deadlock|Mismatch"),
        ("wgmma", "wgmma_wait<1>();", "wgmma_wait<2>();", "Mismatch|nan location"),
        ("wgmma", "kMathWarps * kCluster);", "kMathWarps * kCluster + 1);", "deadlock"),
        ("wgmma", "u64{kSwizzleBytes >> 4}", "u64{kSwizzleBytes >> 5}", "Mismatch"),
        ("wgmma", "if constexpr (kCluster > 1) sync_cluster();", "", "block that has exited"),
        ("wgmma", "% kSwizzleBytes;", "% 128;", "multiple of 1024"),
        (
            "tiles",
            "wait_for_phase(handover.filled(), handover.lap);",
            "",
            "too many|deadlock|Mismatch|nan",
        ),
        ("tiles", "wait_for_phase(handover.drained(), handover.lap ^ 1);", "", "deadlock|Mismatch"),
        ("blocks", "ring.wait_until_drained();\n    rows", "rows", "too many|deadlock|Mismatch"),
        ("mma", "load_rhs(k + kStride)", "load_rhs(k)", "Mismatch"),
        ("mma", "sync_block();\n\n  Output", "Output", "nan location"),
        ("mma", "lower[j], upper[j + 1]", "upper[j + 1], lower[j]", "Mismatch"),
        ("mma", "lesser(r, row_end - count)", "r", "outside every buffer"),
    ],
)
def test_a_planted_fault_shows(model, kernel, find, replacement, symptom):
    (m, n, k), block = SHAPES[kernel], SCALES[kernel]
    lhs, rhs = operand("mk", (m, k), E4M3, block), operand("nk", (n, k), E4M3, block)
    model.plant_fault(find, replacement)
    with pytest.raises((AssertionError, jax.errors.JaxRuntimeError), match=symptom):
        (result,) = model.run(gemm_case(lhs, rhs), "mma" if kernel == "mma" else "wgmma")
        np.testing.assert_array_equal(result, product(lhs, rhs))
