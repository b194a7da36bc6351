.PHONY: test-gpu-compile test-gpu-headers bench-gpu-compile setup-gpu test-gpu bench-gpu

# XLA's GPU compiler needs no GPU. It goes in a folder of its own, which no other test sees. Its
# release can trail jax's, so the folder also gets the jax that matches it.
GPU_COMPILER = $(abspath $(VENV))/gpu-compiler
INSTALL_COMPILER = $(PYTHON) -m pip install --quiet --no-deps --target $(GPU_COMPILER)
version_of = $$($(PYTHON) -c 'from importlib.metadata import version; print(version("$(1)"))')

$(GPU_COMPILER)/.installed: pyproject.toml | setup
	rm -rf $(GPU_COMPILER)
	$(INSTALL_COMPILER) "jax-cuda13-plugin<=$(call version_of,jaxlib)" \
	  "jax-cuda13-pjrt<=$(call version_of,jaxlib)" "nvidia-cuda-nvcc<14" "nvidia-nvvm<14"
	export PYTHONPATH=$(GPU_COMPILER); version=$(call version_of,jax-cuda13-plugin); \
	  $(INSTALL_COMPILER) jax==$$version jaxlib==$$version
	@touch $@

WITH_COMPILER = PYTHONPATH=$(GPU_COMPILER) PATH="$(GPU_COMPILER)/nvidia/cu13/bin:$$PATH" \
  JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 JAX_FP8_CUDA=off

test-gpu-compile: $(GPU_COMPILER)/.installed
	$(WITH_COMPILER) $(PYTEST) -m gpu_compile tests/gpu_compile

# NVIDIA's headers and cuBLASLt, which XLA's compiler must not find.
TOOLKIT = $(abspath $(VENV))/cuda-toolkit

$(TOOLKIT)/.installed: | setup
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(TOOLKIT) \
	  $(foreach name,cublas cuda-runtime cuda-nvrtc cuda-crt cuda-cccl,"nvidia-$(name)>=13,<14")
	@touch $@

test-gpu-headers: $(TOOLKIT)/.installed
	JAX_FP8_TEST_TOOLKIT=$(TOOLKIT)/nvidia/cu13 $(PYTEST) -m gpu_headers tests/gpu_compile

bench-gpu-compile: $(GPU_COMPILER)/.installed
	$(WITH_COMPILER) $(PYTHON) -m benchmarks.training_memory --gpu H100
	$(WITH_COMPILER) $(PYTHON) -m benchmarks.training_estimates

# The other targets need an NVIDIA GPU, and fail without one.
setup-gpu: setup
	@nvidia-smi -L || { echo "No NVIDIA GPU was found." >&2; exit 1; }
	@$(PYTHON) -m pip show -q jax-cuda13-plugin jax-cuda12-plugin 2>/dev/null || \
	  $(PYTHON) -m pip install "jax[cuda13]==$(call version_of,jax)"

# Most of the time goes to compiling, so many processes share the GPU.
test-gpu: setup-gpu
	JAX_FP8_TEST_GPU=1 JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false \
	  $(PYTEST) --maxprocesses=16 -m "on_gpu and not cpu_only" tests/cuda tests/primitives tests/ops

# Training runs as a user's would: on the kernels that `tune` chose, if it has run.
bench-gpu: setup-gpu
	JAX_PLATFORMS=cuda,cpu $(PYTHON) -m benchmarks.gpu
	JAX_PLATFORMS=cuda,cpu $(PYTHON) -m benchmarks.gpu_layers
	JAX_PLATFORMS=cuda,cpu $(PYTHON) -m benchmarks.training
