"""Empirical risk minimisation: the baseline."""

from pyvil.methods.base import Method


class ERM(Method, name="erm"):
    """Cross-entropy on batches that hold as many images of each source domain."""
