"""JAX primitives, each with a plain-JAX reference that is its specification."""
