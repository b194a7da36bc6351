"""Builds the model of a GPU in model/, and calls the real CUDA handlers on it through XLA's CPU."""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

import jax
import numpy as np

from jax_fp8._native import cuda as backend

FOLDER = Path(__file__).parents[1] / "cuda" / "model"
COMPILER = os.environ.get("CXX", "c++")
# Fibers switch stacks with longjmp, which a fortified C library takes for corruption.
FLAGS = "-std=c++20 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE"


class Controls(ctypes.Structure):
    """model/state.h's struct of that name."""

    _fields_ = (
        ("architecture", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("driver_version", ctypes.c_int),
        ("device", ctypes.c_int),
        ("compiles", ctypes.c_int),
        ("module_loads", ctypes.c_int),
        ("graph_replays", ctypes.c_int),
        ("second_multiprocessors", ctypes.c_int),
        ("context_calls", ctypes.c_int),
        ("cublas_version", ctypes.c_int),
        ("cublas_declines", ctypes.c_int),
        ("ticks", ctypes.c_int64),
        ("find", ctypes.c_char * 128),
        ("replacement", ctypes.c_char * 128),
    )


def build(folder):
    """The path of one library that stands in for the driver, NVRTC and cuBLASLt."""
    path = str(folder / "libmodel.so")
    whole = folder / "model.cc"  # As one unit, it compiles in a third of the time.
    whole.write_text("".join(f'#include "{each}"\n' for each in sorted(FOLDER.glob("*.cc"))))
    command = [COMPILER, *FLAGS.split(), "-O2", "-Wno-psabi", str(whole), "-o", path, "-ldl"]
    command += [f"-I{FOLDER.parents[2] / 'ffi'}", "-isystem", jax.ffi.include_dir()]
    command += [f'-DMODEL_FOLDER="{FOLDER}"']
    command += [f"-DMODEL_COMMAND=\"{COMPILER} {FLAGS} -Og -w -Wl,--no-as-needed '{path}'\""]
    subprocess.run(command, check=True)
    return path


class Model:
    def __init__(self, path):
        self.path = path
        library = ctypes.CDLL(self.path)
        self.controls = Controls.in_dll(library, "controls")
        self._defaults = bytes(self.controls)
        library.adapter.restype = ctypes.c_void_p
        for index, (target, stages) in enumerate(backend.handlers().items()):
            adapter = library.adapter(
                index, _unwrap(stages["initialize"]), _unwrap(stages["execute"])
            )
            jax.ffi.register_ffi_target(f"model_{target}", jax.ffi.pycapsule(adapter), "cpu")

    def reset(self):
        ctypes.memmove(ctypes.byref(self.controls), self._defaults, len(self._defaults))
        self.restart()

    def restart(self, cache="", winners=(), cache_bytes=2**30, driver=None, find_nvrtc=None):
        """As a new process would: with nothing in memory."""
        finders = find_nvrtc or self.find, self.find
        backend.configure(
            driver or self.path, *finders, str(cache), cache_bytes, lambda: set(winners)
        )

    def find(self):
        return self.path

    def plant_fault(self, find, replacement):
        """Edits the source of the kernels that are compiled from now on."""
        self.controls.find, self.controls.replacement = find.encode(), replacement.encode()

    def jit(self, request):
        call = jax.ffi.ffi_call(f"model_{request.target}", request.results)
        return jax.jit(functools.partial(call, **request.attributes))

    def run(self, case, kernel):
        """The case's results. It must have run on a kernel whose name starts with `kernel`."""
        before = backend.launches()
        with jax.default_device(jax.devices("cpu")[0]):
            results = [np.asarray(each) for each in self.jit(case.request)(*case.operands)]
        (ran,) = [name for name, count in backend.launches().items() if count != before.get(name)]
        assert ran.startswith(kernel), f"it ran on {ran}"
        return results


def _unwrap(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.c_void_p(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))
