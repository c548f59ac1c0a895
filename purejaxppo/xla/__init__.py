"""Workarounds for the XLA compiler. Every optimisation barrier is in this package."""
