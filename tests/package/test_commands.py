"""Each command in the README and the manual, in a fresh clone: `make test-commands`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import venv

import pytest

from examples import gpt2
from tests.support.manual import PAGES, ROOT, blocks, run
from tests.support.tiny_models import write_chat_model, write_gpt2

pytestmark = pytest.mark.install

COMMAND = re.compile(r"(\w+=\S+ )*(pip|python|pytest|make) \S.*")


def commands():
    """Every line of a shell block and every command in backticks, less comments and [options]."""
    found = []
    for page in PAGES:
        found += (line for block in blocks(page, "sh") for line in block.splitlines())
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
        found += filter(COMMAND.fullmatch, re.findall(r"`([^`]+)`", prose))
    return list(dict.fromkeys(re.sub(r" +#.*| \[-.*]", "", each) for each in found if each))


INSTALLS = [each for each in commands() if each.startswith("pip install")]
OTHERS = [each for each in commands() if each not in INSTALLS]


def fill_hub_cache(cache):
    """Tiny models stand in for those that the commands name, so nothing is downloaded."""
    writers = dict.fromkeys(
        re.findall(r"examples\.(?:llama|server) (\S+)", "\n".join(OTHERS)), write_chat_model
    )
    for name, write in (writers | {gpt2.MODEL: write_gpt2}).items():
        root, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
        (root / "snapshots" / commit).mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text(commit)
        write(root / "snapshots" / commit)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Runs a line in a fresh clone, with a fresh environment active, after each install."""
    home = tmp_path_factory.mktemp("user")
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (home / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, home / "clone" / name)
    venv.create(home / "env", with_pip=True)
    fill_hub_cache(home / "hub")
    env = {key: os.environ[key] for key in os.environ if not key.startswith(("MAKE", "PYTHON"))}
    env |= {"PATH": f"{home / 'env/bin'}{os.pathsep}{env['PATH']}", "JAX_PLATFORMS": "cpu"}
    env |= {"HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}

    def typed(line):
        options = {"cwd": home / "clone", "env": env, "input": "Hello\n", "text": True}
        process = subprocess.run(line, shell=True, capture_output=True, **options)
        return process.returncode, process.stdout + process.stderr

    for line in INSTALLS:
        # NVIDIA's libraries are gigabytes, so pip only resolves those.
        status, output = typed(f"{line} --dry-run" if "cuda" in line else line)
        assert status == 0 and "does not provide the extra" not in output, f"{line}\n{output}"
    return typed


def test_the_commands_are_found():
    assert "pip install ." in INSTALLS and {"make demo", "python -m jax_fp8 tune"} <= set(OTHERS)


@pytest.mark.parametrize("line", OTHERS)
def test_command(shell, line):
    """As typed, but the suites and benchmarks are only looked up, and training is cut short."""
    program = next(word for word in shlex.split(line) if "=" not in word)
    if program == "pytest":  # A contributor has the tests' own environment.
        run("sh", "-c", f"{shlex.quote(sys.executable)} -m {line} --collect-only", cwd=ROOT)
    elif program == "make" and line != "make demo":
        status, output = shell(f"{line} --dry-run")
        assert status == 0, output
        for names in re.findall(r"for name in (.*?); do .* -m benchmarks", output):
            assert all((ROOT / f"benchmarks/{name}.py").exists() for name in names.split())
    elif line.endswith("jax_fp8 tune"):
        status, output = shell(line)
        assert status == 1 and output.startswith("tune failed: JAX has no CUDA GPU"), output
    else:
        status, output = shell(f"{line} --steps 2" if "examples.train" in line else line)
        assert status == 0 and "Traceback" not in output, output
