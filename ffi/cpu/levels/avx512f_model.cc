// The level's own source, built on the software model of its instructions.
#define JAX_FP8_MODEL

#include "cpu/levels/avx512f.cc"
