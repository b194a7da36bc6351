// Registers tests and reports their failures.
#pragma once

#include <sstream>
#include <string>

#include "cpu/runtime/levels.h"

namespace jax_fp8::test {

using cpu::Level;

// Not a std::exception, so that no test mistakes it for a target's error.
struct Failure {
  std::string message;
};

template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  message.precision(9);
  (message << ... << parts);
  throw Failure{message.str()};
}

bool add_test(const char* name, void (*body)());
bool add_test(const char* name, void (*body)(const Level&));

}  // namespace jax_fp8::test

#define CHECK(condition, ...) \
  ((condition)                \
       ? void()               \
       : fail(__FILE_NAME__ ":", __LINE__, ": " #condition __VA_OPT__(, ": ", ) __VA_ARGS__))

#define TEST(name)                                        \
  static void name();                                     \
  static const bool name##_added = add_test(#name, name); \
  static void name()

// Runs at each level that this machine can, with the guard pages on one side and then the other.
#define LEVEL_TEST(name)                                  \
  static void name(const Level&);                         \
  static const bool name##_added = add_test(#name, name); \
  static void name(const Level& level)
