"""Compiles the JAX program of one GPU thread to a Mosaic GPU kernel. It knows nothing of PPO.

Every element of the program's small arrays becomes a register, so ordinary JAX functions, such as
a loss or an environment's step, run inside a kernel unchanged.
"""
