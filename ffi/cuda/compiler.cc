#include "cuda/compiler.h"

#include <algorithm>
#include <memory>

#include "cuda/disk_cache.h"
#include "cuda/source.h"

namespace jax_fp8::cuda {
namespace {

std::vector<std::string> options_for(int architecture) {
  return {
      text("--gpu-architecture=sm_", architecture, architecture == 90 ? "a" : ""),
      "--std=c++17",
      "--device-as-default-execution-space",
      "--fmad=false",         // Each step of an epilogue rounds, as it does on the CPU.
      "--diag-suppress=177",  // Not every kernel reads every generated constant.
      "--ptxas-options=--verbose",
  };
}

}  // namespace

template <typename... Parameters>
void Compiler::call(const Symbol<nvrtcResult(Parameters...)>& symbol,
                    std::type_identity_t<Parameters>... args) const {
  const nvrtcResult status = symbol.checked()(args...);
  if (status == NVRTC_SUCCESS) return;
  throw std::runtime_error(text(symbol.name, " failed: ", nvrtcGetErrorString.checked()(status)));
}

Compiler::Compiler(const std::string& path) : library_("NVRTC", path) {
  int major = 0, minor = 0;
  call(nvrtcVersion, &major, &minor);
  version_ = 1000 * major + 10 * minor;
  if (major < 12) throw std::runtime_error(text("NVRTC ", major, " is too old: 12 is needed"));
  // NVRTC opens this by name, and pip's copy of it does not search its own folder. If it is not
  // there, it is on the loader's path or the first compile says so.
  const auto builtins =
      nvrtcVersion.file().replace_filename(text("libnvrtc-builtins.so.", major, ".", minor));
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
}

std::string Compiler::cache_key(const std::string& source, int architecture) const {
  std::string key = text("NVRTC ", version_);
  for (const std::string& option : options_for(architecture)) key += " " + option;
  for (const KernelFile& file : kernel_files())
    key += text("\n", file.name, " ", digest(file.text));
  return text(key, "\n", source);
}

Compiler::Output Compiler::compile(const std::string& source, int architecture) const {
  std::vector<const char*> names, texts, options;
  for (const KernelFile& file : kernel_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  const std::vector<std::string> held = options_for(architecture);
  for (const std::string& option : held) options.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  call(nvrtcCreateProgram, &program, source.c_str(), "generated.cu", int(names.size()),
       texts.data(), names.data());
  const auto destroy = [&](nvrtcProgram p) { nvrtcDestroyProgram.checked()(&p); };
  const std::unique_ptr<_nvrtcProgram, decltype(destroy)> owner(program, destroy);
  const auto fetch = [&](const auto& get_size, const auto& get) {
    size_t size = 0;
    call(get_size, program, &size);
    std::string bytes(size, '\0');
    call(get, program, bytes.data());
    return bytes;
  };

  const nvrtcResult status =
      nvrtcCompileProgram.checked()(program, int(options.size()), options.data());
  const std::string log = fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str();
  if (status != NVRTC_SUCCESS) {
    throw std::runtime_error(text("NVRTC could not compile a kernel for sm_", architecture, ": ",
                                  nvrtcGetErrorString.checked()(status), "\n", log));
  }
  return {fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN), log};
}

}  // namespace jax_fp8::cuda
