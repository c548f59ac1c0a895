"""Runs the fused kernels without a GPU: their PTX in a simulator, or their jaxpr in an emulator."""
