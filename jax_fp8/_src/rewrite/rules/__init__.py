"""A rule a file: what the interpreter does with each kind of step."""
