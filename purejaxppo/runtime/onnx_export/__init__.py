"""Converts a traced JAX function to ONNX. It knows primitives, and nothing of policies."""
