"""The public functions. Each checks and normalises its arguments, then binds primitives."""
