// Runs the tests whose names start with the argument, or all of them.
#include <cstdio>
#include <functional>
#include <vector>

#include "support/array.h"
#include "support/check.h"

namespace jax_fp8::test {
namespace {

struct Test {
  std::string name;
  std::function<void()> body;
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

bool passes(const Test& test) {
  // The name comes first, so that a crash has one.
  std::printf("%s ... ", test.name.c_str());
  std::fflush(stdout);
  reseed(0);
  try {
    test.body();
    std::puts("ok");
    return true;
  } catch (const Failure& failure) {
    std::printf("FAILED\n  %s\n", failure.message.c_str());
  } catch (const std::exception& error) {
    std::printf("FAILED\n  unexpected exception: %s\n", error.what());
  }
  return false;
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  tests().push_back({name, body});
  return true;
}

bool add_test(const char* name, void (*body)(const Level&)) {
  for (const Level& level : cpu::levels()) {
    if (!level.usable()) continue;
    for (const Guard side : {Guard::kAfter, Guard::kBefore}) {
      const char* pass = side == Guard::kAfter ? ", guard after]" : ", guard before]";
      tests().push_back({name + (" [" + std::string(level.name) + pass), [=, &level] {
                           guard = side;
                           reseed(static_cast<int>(side));
                           body(level);
                         }});
    }
  }
  return true;
}

}  // namespace jax_fp8::test

int main(int argc, char** argv) {
  int ran = 0, failed = 0;
  for (const auto& test : jax_fp8::test::tests()) {
    if (argc > 1 && !test.name.starts_with(argv[1])) continue;
    ++ran;
    failed += !jax_fp8::test::passes(test);
  }
  std::printf("%d ran, %d failed\n", ran, failed);
  return ran == 0 || failed > 0;
}
