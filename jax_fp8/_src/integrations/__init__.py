"""What other libraries must be told of `Fp8Array`."""
