// A shared library opened at run time. It is never closed: kernels may outlive their users.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

namespace jax_fp8::cuda {

class Library {
 public:
  // A function that has been looked up. It is an error to call one that was not found.
  struct Symbol {
    const char* name;
    void* address;
  };

  // `role` names the library in errors.
  Library(const std::string& role, const std::string& path)
      : role_(role), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error("cannot load " + role + ": " + dlerror());
  }

  Symbol find(const char* name) const { return {name, dlsym(handle_, name)}; }

  // The file that holds one of its functions, however the library was named.
  std::filesystem::path file_of(const char* name) const {
    Dl_info info{};
    dladdr(checked(find(name)), &info);
    return std::filesystem::weakly_canonical(info.dli_fname);
  }

  // Both of NVIDIA's libraries return an int status, and take ints, sizes and pointers.
  template <typename Result = int, typename... Args>
  Result call(Symbol symbol, Args... args) const {
    return reinterpret_cast<Result (*)(Args...)>(checked(symbol))(args...);
  }
  template <typename Result = int, typename... Args>
  Result call(const char* name, Args... args) const {
    return call<Result>(find(name), args...);
  }

 private:
  void* checked(Symbol symbol) const {
    if (!symbol.address) throw std::runtime_error(role_ + " is too old: it has no " + symbol.name);
    return symbol.address;
  }

  std::string role_;
  void* handle_;
};

}  // namespace jax_fp8::cuda
