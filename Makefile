# `make demo` and `make test` need only Python 3.11 or later and a C++20 compiler.
BASE_PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= $(VENV)-demo
# torchax needs an older PyTorch than the peers do, and so an environment of its own.
FRAMEWORKS_VENV ?= $(VENV)-frameworks
FRAMEWORKS = torchax,keras
LINT_VENV ?= $(VENV)-lint
NIGHTLY_VENV ?= $(VENV)-nightly
# Anything else to ask of pip, such as jax==0.10.2.
PINS ?=
DEMO_PINS ?= $(PINS)
# Whether to build the software models of the AVX-512 and AMX levels, which only tests use.
MODELS ?= ON
BENCHMARKS ?= gemm layouts formats chain attention serving encoders reductions rewriting \
  threads training training_memory lora experts loading scaling sweep convergence accuracy

PYTHON = $(VENV)/bin/python
PYTEST = $(PYTHON) -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal
export PATH := $(abspath $(VENV))/bin:$(PATH)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find ffi -type f)
CXX_FILES = $(shell find ffi tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cuh')

.PHONY: setup peers demo check test test-newest test-all test-slow test-peers test-examples \
  test-nightly test-frameworks test-libraries test-install test-commands wheel wheels lint format bench bench-engines docs
# The environments share one build folder, so that the kernels are compiled once.
.NOTPARALLEL:

# $(call install,environment,extras,models,more for pip)
define install
@echo "Building jax_fp8 into $(1). The first time takes a few minutes."
$(1)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
$(1)/bin/python -m pip install --quiet --editable ".[$(2)]" $(4) \
  -Cbuild-dir=build/editable -Ccmake.define.JAX_FP8_MODELS=$(3)
endef

# `make test PYTHON=python3` uses that environment as it is, which needs no network.
setup: $(if $(filter command,$(origin PYTHON)),,$(VENV)/.development)

$(VENV)/bin/python $(DEMO_VENV)/bin/python $(FRAMEWORKS_VENV)/bin/python $(LINT_VENV)/bin/python: \
  %/bin/python:
	$(BASE_PYTHON) -m venv $*

$(VENV)/.development: $(BUILD_INPUTS) | $(VENV)/bin/python
	$(call install,$(VENV),test,$(MODELS),$(PINS))
	@touch $@

# PyTorch and the other libraries that some tests and benchmarks compare with.
peers: $(if $(filter command,$(origin PYTHON)),,$(VENV)/.peers)

$(VENV)/.peers: $(VENV)/.development
	$(call install,$(VENV),peers,$(MODELS),$(PINS))
	@touch $@

$(DEMO_VENV)/.demo: $(BUILD_INPUTS) | $(DEMO_VENV)/bin/python
	$(call install,$(DEMO_VENV),demo,OFF,$(DEMO_PINS))
	@touch $@

demo: $(DEMO_VENV)/.demo
	$(DEMO_VENV)/bin/python -m examples.gpt2

# Most of this tier's time is XLA compiling tiny programs. The slow tier keeps LLVM's optimizations.
QUICK_XLA = --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1

# A sample of each layer, for an answer in about a minute.
check: lint setup
	XLA_FLAGS="$(QUICK_XLA) $$XLA_FLAGS" $(PYTEST) -m "not slow" $(addprefix tests/,package ir explain \
	  native/test_ffi.py rewrite/test_patterns.py checkpoints/test_saving.py)

test: setup
	XLA_FLAGS="$(QUICK_XLA) $$XLA_FLAGS" $(PYTEST) -m "not slow"

# The part of `test` that leans most on JAX, for a release that it has not met.
test-newest: setup
	XLA_FLAGS="$(QUICK_XLA) $$XLA_FLAGS" $(PYTEST) -m "not slow" \
	  $(addprefix tests/,core array ir analysis rewrite explain integrations) \
	  $(addprefix tests/primitives/test_,derivatives.py sharding.py platforms.py)

# JAX_NIGHTLY_INDEX is the package index that JAX's installation page gives for nightly builds.
test-nightly:
	$(MAKE) setup VENV=$(NIGHTLY_VENV) MODELS=OFF
	$(NIGHTLY_VENV)/bin/python -m pip install --quiet --upgrade --pre jax jaxlib \
	  --index-url "$${JAX_NIGHTLY_INDEX:?set it to the package index of the nightly builds of JAX}"
	$(NIGHTLY_VENV)/bin/python -c 'import jax; assert "dev" in jax.__version__, jax.__version__'
	$(MAKE) test-newest VENV=$(NIGHTLY_VENV)

# What `test` leaves out.
test-all: test-slow test-peers test-examples test-native test-gpu-compile test-gpu-headers

test-slow: setup
	$(PYTEST) -m slow

test-peers: peers
	XLA_FLAGS="$(QUICK_XLA) $$XLA_FLAGS" $(PYTEST) -m peers tests/checkpoints tests/examples

test-examples: setup $(DEMO_VENV)/.demo
	DEMO_PYTHON=$(abspath $(DEMO_VENV))/bin/python $(PYTEST) -m demo tests/examples

$(FRAMEWORKS_VENV)/.frameworks: $(BUILD_INPUTS) | $(FRAMEWORKS_VENV)/bin/python
	$(call install,$(FRAMEWORKS_VENV),$(FRAMEWORKS),OFF,pytest hypothesis $(PINS))
	@touch $@

test-frameworks: $(FRAMEWORKS_VENV)/.frameworks
	KERAS_BACKEND=jax XLA_FLAGS="$(QUICK_XLA) $$XLA_FLAGS" \
	  $(FRAMEWORKS_VENV)/bin/python -m pytest -q -m frameworks tests/frameworks

# NNX and Qwix do not import on the newest jax, so their tests also get the last one that they do.
# That one needs SciPy, and the newest does not bring it.
LIBRARY_JAX = $(abspath $(VENV))/library-jax

test-libraries: setup
	jax=$$($(PYTHON) -c 'from tests.support.optional import *; print(*THEIR_NEWEST_JAX, sep=".")'); \
	  $(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(LIBRARY_JAX) \
	    jax==$$jax jaxlib==$$jax scipy
	PYTHONPATH=$(LIBRARY_JAX) XLA_FLAGS="$(QUICK_XLA) $$XLA_FLAGS" $(PYTEST) -m "not slow" \
	  $(shell grep -rlE --include='test_*.py' 'skip."(flax.nnx|qwix)' tests)

# For this Linux and later ones. `wheels` serves older ones too, and macOS.
wheel: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --upgrade "pip>=25.1"
	$(PYTHON) -m pip install --quiet --group release
	rm -rf build/wheel
	$(PYTHON) -m build --outdir build/wheel
	auditwheel repair --wheel-dir dist build/wheel/*.whl

# On Linux it needs Docker.
wheels: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet cibuildwheel
	$(PYTHON) -m cibuildwheel --output-dir dist

test-install: setup wheel
	$(PYTEST) -m install tests/package/test_install.py

test-commands: setup
	$(PYTHON) -m pytest -q -m install tests/package/test_commands.py

$(LINT_VENV)/.lint: pyproject.toml | $(LINT_VENV)/bin/python
	$(LINT_VENV)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	$(LINT_VENV)/bin/python -m pip install --quiet --no-compile --group lint
	@touch $@

lint: $(LINT_VENV)/.lint
	$(LINT_VENV)/bin/ruff check .
	$(LINT_VENV)/bin/ruff format --check .
	$(LINT_VENV)/bin/mypy
	@$(LINT_VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(LINT_VENV)/.lint
	$(LINT_VENV)/bin/ruff format .
	@$(LINT_VENV)/bin/clang-format -i $(CXX_FILES)

bench: peers
	@set -e; for name in $(BENCHMARKS); do JAX_PLATFORMS=cpu $(PYTHON) -m benchmarks.$$name; done

# The manual's tables and plots, from benchmarks/results/.
docs: setup
	$(PYTHON) -m benchmarks.publish

# OpenVINO's exporter pins other libraries, and so has an environment of its own. It needs no
# torchvision, and nothing here should report its use to anyone.
OPENVINO_VENV = $(VENV)-openvino

$(OPENVINO_VENV)/.exporter:
	$(BASE_PYTHON) -m venv $(OPENVINO_VENV)
	$(OPENVINO_VENV)/bin/python -m pip install --quiet "optimum-intel[openvino]" torch==2.13.0
	$(OPENVINO_VENV)/bin/python -m pip uninstall --quiet --yes openvino-telemetry torchvision
	@touch $@

# Without those flags, GCC 12 miscompiles llama.cpp's AMX code.
bench-engines: peers $(OPENVINO_VENV)/.exporter
	CXXFLAGS="-fno-tree-dse -fno-dse" $(PYTHON) -m pip install --quiet --group engines
	$(PYTHON) -m pip uninstall --quiet --yes openvino-telemetry
	OPENVINO_PYTHON=$(OPENVINO_VENV)/bin/python JAX_PLATFORMS=cpu $(PYTHON) -m benchmarks.models

include native.mk cuda.mk
