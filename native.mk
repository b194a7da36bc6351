# The C++ tests, which need neither Python nor XLA. Each target has its own folder under build/.
.PHONY: test-native test-threads test-arm test-no-avx test-clang test-macos fuzz

NATIVE_JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
FUZZ_SECONDS ?= 60
CLANG ?= clang++

SANITIZE = -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS

# Older sanitizers fail to start under a recent kernel's address randomization.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

# $(call native_needs,program,Debian package)
native_needs = @command -v $(1) >/dev/null || \
  { echo "$(1) was not found: install the Debian package $(2)." >&2; exit 1; }

# $(call native_build,folder,compiler,flags,CMake options,Ninja targets)
native_build = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=$(2) \
  "-DCMAKE_CXX_FLAGS=$(3)" $(4) && ninja -C build/$(1) -j $(NATIVE_JOBS) $(5)

# $(call native_test,folder)
native_test = ctest --test-dir build/$(1)/tests/native -j $(NATIVE_JOBS) \
  --output-on-failure --no-tests=error

# -Og, because optimizing the instrumented kernels takes longer than it saves.
test-native: setup
	$(call native_needs,g++,g++)
	$(call native_build,native,g++,-Og $(SANITIZE),-DJAX_FP8_MODELS=ON)
	$(FIXED_ADDRESSES) $(call native_test,native)

test-threads: setup
	$(call native_needs,g++,g++)
	$(call native_build,threads,g++,-Og -g1 -fsanitize=thread,,test_threads test_allocation)
	$(FIXED_ADDRESSES) $(call native_test,threads) -R 'threads|allocation'

test-arm: setup
	$(call native_needs,aarch64-linux-gnu-g++,g++-aarch64-linux-gnu)
	$(call native_needs,qemu-aarch64,qemu-user)
	$(call native_build,arm,aarch64-linux-gnu-g++,,-DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;/usr/aarch64-linux-gnu")
	JAX_FP8_TEST_LEVEL=neon $(call native_test,arm)

test-clang: setup
	$(call native_needs,$(CLANG),clang)
	$(call native_build,clang,$(CLANG),-Werror,-DCMAKE_BUILD_TYPE=Release)
	$(call native_test,clang)

# Compiles the extension module for macOS on Arm, with the clang and the system headers in Zig's
# package. Nothing is linked, since Zig's linker cannot read nanobind's list of Python's symbols.
test-macos: setup
	$(PYTHON) -m pip install --quiet "ziglang<1" nanobind
	$(call native_build,macos,"$(abspath $(PYTHON));-m;ziglang;c++;-target;aarch64-macos",, \
	  -DSKBUILD=2 -DPython_EXECUTABLE=$(abspath $(PYTHON)) \
	  -Dnanobind_DIR=$$($(PYTHON) -m nanobind --cmake_dir) \
	  -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_BUILD_TYPE=Release \
	  "-DCMAKE_CXX_ARCHIVE_CREATE=$(abspath $(PYTHON)) -m ziglang ar qc <TARGET> <OBJECTS>" \
	  -DCMAKE_CXX_ARCHIVE_FINISH=true -DCMAKE_INSTALL_NAME_TOOL=true \
	  -DCMAKE_CXX_LINKER_LAUNCHER=true)

# Optimized as a wheel is. Every test runs on a CPU with SSE3 at most, where a stray AVX
# instruction faults; dispatch also runs on CPUs that lack one of the AVX2 level's features.
test-no-avx: setup
	$(call native_needs,x86_64-linux-gnu-g++,g++ (g++-x86-64-linux-gnu on another architecture))
	$(call native_needs,qemu-x86_64,qemu-user)
	$(call native_build,no-avx,x86_64-linux-gnu-g++,,-DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=x86_64 \
	  "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-x86_64;-L;/usr/x86_64-linux-gnu")
	QEMU_CPU=qemu64 JAX_FP8_TEST_LEVEL=portable $(call native_test,no-avx)
	for lacking in avx2 fma f16c xsave; do \
	  QEMU_CPU=Haswell,-$$lacking JAX_FP8_TEST_LEVEL=portable $(call native_test,no-avx) -R dispatch \
	    || exit; \
	done
	QEMU_CPU=Haswell JAX_FP8_TEST_LEVEL=avx2 $(call native_test,no-avx) -R dispatch

# The corpus grows from run to run. A failing input is saved beside it; pass that file to
# build/fuzz/tests/native/fuzz_targets to replay it.
fuzz: setup
	$(call native_needs,$(CLANG),clang)
	@ls "$$($(CLANG) -print-runtime-dir)"/libclang_rt.fuzzer*.a >/dev/null 2>&1 || \
	  { echo "libFuzzer was not found: install the Debian package libclang-rt-dev." >&2; exit 1; }
	$(call native_build,fuzz,$(CLANG),-O1 $(SANITIZE) -fsanitize=fuzzer-no-link,-DJAX_FP8_FUZZ=ON)
	mkdir -p build/fuzz/corpus
	$(FIXED_ADDRESSES) build/fuzz/tests/native/fuzz_targets build/fuzz/corpus -artifact_prefix=build/fuzz/ \
	  -dict=tests/native/targets/fuzz_targets.dict -max_len=1024 -len_control=0 -timeout=60 \
	  -max_total_time=$(FUZZ_SECONDS)
