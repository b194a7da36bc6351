"""Our declarations of NVIDIA's functions, against its own headers and libraries."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from jax_fp8._native import cuda as backend
from jax_fp8._src.native import cuda
from tests.support.device_model import COMPILER

pytestmark = pytest.mark.gpu_headers

FFI = Path(__file__).parents[2] / "ffi"
TOOLKIT = Path(os.environ.get("JAX_FP8_TEST_TOOLKIT", "/usr/local/cuda"))


def machine_code(source, folder, *flags, root=FFI):
    command = [COMPILER, "-std=c++20", "-O1", "-c", f"-I{root}", *flags, "-o", folder / "out.o"]
    subprocess.run([*command, FFI / "cuda" / source], check=True)
    return (folder / "out.o").read_bytes()


def with_real_headers(source, folder):
    flags = "-DJAX_FP8_VENDOR_HEADERS", "-isystem", TOOLKIT / "include"
    return machine_code(source, folder, *flags)


@pytest.mark.parametrize("source", ["driver.cc", "compiler.cc", "cublas.cc"])
def test_the_real_headers_give_the_same_machine_code(source, tmp_path):
    assert machine_code(source, tmp_path) == with_real_headers(source, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong"), [("BLK128x128_32F = 5", "BLK128x128_32F = 6"), ("int64_t column", "int c")]
)
def test_a_wrong_declaration_shows(tmp_path, right, wrong):
    header = shutil.copytree(FFI, tmp_path / "ffi") / "cuda" / "vendor_api.h"
    header.write_text(header.read_text().replace(right, wrong))
    spoiled = machine_code("cublas.cc", tmp_path, root=tmp_path / "ffi")
    assert spoiled != with_real_headers("cublas.cc", tmp_path)


def test_the_real_library_has_each_function_and_is_found_once_loaded():
    cuda.configure()
    library = ctypes.CDLL(str(TOOLKIT / "lib" / "libcublasLt.so.13"))
    names = re.findall(r"JAX_FP8_IMPORT\((\w+)\)", (FFI / "cuda" / "cublas.h").read_text())
    assert "cublasLtMatmul" in names and [n for n in names if not hasattr(library, n)] == []
    major, minor = divmod(library.cublasLtGetVersion() // 100, 100)
    assert backend.cublas_version() == 1000 * major + 10 * minor
