"""The errors that users may catch."""


class RewriteError(Exception):
    """`rewrite` cannot do what it was asked to."""
