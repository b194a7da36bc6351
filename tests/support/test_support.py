"""The helpers that other tests expect to find nothing can find something."""

import jax.numpy as jnp
import pytest

from tests.support import F32, large_ops, normal, optional, random_fp8, widens_fp8


def test_a_widened_weight_is_seen():
    x, codes = normal(0, (2, 64)), random_fp8(1, (64, 64)).data

    def stock(x, codes):
        return x @ (codes.astype(F32) * 2)

    assert widens_fp8(stock, x, codes) and large_ops(stock, x, codes, size=codes.size)
    assert not widens_fp8(jnp.sin, x) and not large_ops(jnp.sin, x, size=codes.size)


def test_only_listed_libraries_are_skipped(monkeypatch, tmp_path):
    with pytest.raises(ModuleNotFoundError):
        optional.import_or_skip("absent_library")
    monkeypatch.setattr(optional, "MAY_BE_ABSENT", ("absent_library", "broken_library"))
    with pytest.raises(pytest.skip.Exception):
        optional.import_or_skip("absent_library.part")
    (tmp_path / "broken_library.py").write_text("from jax import nothing")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="nothing"):
        optional.import_or_skip("broken_library")
