"""Each way to install, outside the checkout: `make test-install`."""

import functools
import os
import shutil
import sys
import venv

import pytest

from tests.support.manual import ROOT, python_blocks, run

pytestmark = pytest.mark.install


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(kind, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python, source, env = tmp_path / "env/bin/python", f"git+{ROOT.as_uri()}", dict(os.environ)
    if kind == "wheel":
        # The one that `make wheel` has just repaired.
        source = max(ROOT.glob("dist/*manylinux*.whl"), key=os.path.getmtime)
        env["PATH"] = str(python.parent)
        assert not any(shutil.which(name, path=env["PATH"]) for name in ("cc", "c++", "cmake"))
    elif kind == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "-o", "dist", ROOT, cwd=tmp_path)
        (source,) = (tmp_path / "dist").iterdir()
    in_env = functools.partial(run, python, cwd=tmp_path, env=env)
    in_env("-m", "pip", "install", "--no-compile", source)

    assert "stream_nk ok" in in_env("-m", "jax_fp8")
    assert "dots fused" in in_env("-c", python_blocks(ROOT / "README.md")[0])
    assert list(tmp_path.glob("env/lib/*/site-packages/jax_fp8/py.typed"))
