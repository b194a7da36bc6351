// A shared library opened at run time. It is never closed: kernels may outlive their users.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

#include "cuda/vendor_api.h"

namespace jax_fp8::cuda {

// A function that has been looked up. It is an error to call one that was not found.
template <typename Function>
struct Symbol {
  const char *library, *name;
  Function* address;

  Function* checked() const {
    if (address) return address;
    throw std::runtime_error(std::string(library) + " is too old: it has no " + name);
  }

  // The file that holds it, however the library was named.
  std::filesystem::path file() const {
    Dl_info info{};
    dladdr(reinterpret_cast<void*>(checked()), &info);
    return std::filesystem::weakly_canonical(info.dli_fname);
  }
};

class Library {
 public:
  // `role` names the library in errors.
  Library(const char* role, const std::string& path)
      : role_(role), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(std::string("cannot load ") + role + ": " + dlerror());
  }

  template <typename Function>
  Symbol<Function> find(const char* name) const {
    return {role_, name, reinterpret_cast<Function*>(dlsym(handle_, name))};
  }

 private:
  const char* role_;
  void* handle_;
};

// In a class with a `library_`: a member that stands for the function of the same name.
#define JAX_FP8_IMPORT(name) Symbol<decltype(::name)> name = library_.find<decltype(::name)>(#name)

}  // namespace jax_fp8::cuda
