"""The FFI targets as Python sees them: their names, their programs' text, and CUDA's state."""
