"""Kernels for MLPs whose weights do not fit a thread block's registers."""
