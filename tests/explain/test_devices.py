"""`explain(device=...)`, which describes a GPU from any machine.

tests/gpu_compile holds its `fp8_cores` to what XLA's compiler makes.
"""

import jax
import jax.numpy as jnp
import pytest

import jax_fp8 as fp8
from tests.support import BF16


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, BF16)


def loss(weights, x):
    return (jax.nn.relu(x @ weights[0]) @ weights[1]).astype(jnp.float32).sum()


MLP = [bf16(4096, 14336), bf16(14336, 4096)], bf16(8192, 4096)


def families(dot):
    return {name.split()[0] for name in dot.candidates}


@pytest.mark.parametrize(
    ("recipe", "with_fp8"),
    [("rowwise", {"L40S", "H100", "B200"}), ("blockwise", set()), ("mxfp8", {"B200"})],
)
def test_which_recipes_reach_fp8_tensor_cores(recipe, with_fp8):
    step = jax.grad(fp8.autocast(loss, recipe), (0, 1))
    for gpu in "A100", "L40S", "H100", "B200":
        report = fp8.explain(step, device=gpu)(*MLP)
        assert len(report.dots) == 5 and report.device == gpu and report.kernel_share == 0
        assert report.fp8_core_share == (gpu in with_fp8)


def test_what_tune_could_add_to_block_scales():
    report = fp8.explain(loss, "blockwise", device="h100")(*MLP)
    assert [families(dot) for dot in report.dots] == [{"cublaslt", "wgmma"}] * 2
    assert "`python -m jax_fp8 tune` would use `cublaslt tiles by blocks`" in report.dots[0].reason
    totals = (
        "On H100, 0% use FP8 tensor cores; `tune` would try kernels on 100%, and could add 100%"
    )
    assert totals in " ".join(str(report).split())
    assert "could add" not in str(fp8.explain(loss, "blockwise", device="L40S")(*MLP))


def test_a_wide_operand_never_reaches_them():
    weights = jax.eval_shape(lambda w: fp8.quantize_params(loss, w, MLP[1]), MLP[0])
    report = fp8.explain(loss, device="H100")(weights, bf16(1, 4096))
    assert [families(dot) for dot in report.dots] == [{"mma"}] * 2
    assert report.fp8_core_share == 0 and "could add" not in str(report)


def test_attention_on_many_rows_could_go_to_cudnn():
    def layer(q, k, v, w):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True) @ w

    w = fp8.quantize(jnp.ones((128, 128), BF16))
    for tokens, expected in (1024, {"cudnn"}), (16, set()):
        dots = fp8.explain(layer, device="H100")(*[bf16(1, tokens, 8, 128)] * 3, w).dots
        assert [families(dot) for dot in dots[:2]] == [expected] * 2


def test_without_a_device_it_describes_this_machine():
    report = fp8.explain(loss, "blockwise")(*MLP)
    assert report.device is None and report.fp8_core_share == 0
    assert "tensor cores" not in str(report)


@pytest.mark.parametrize("device", ["H900", "", 0])
def test_an_unknown_device_is_refused_at_once(device):
    with pytest.raises(ValueError, match="unknown device .* pass one of A100, .*H100"):
        fp8.explain(loss, device=device)
