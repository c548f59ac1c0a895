"""PPO's rollout and epochs as GPU kernels, written as the JAX program of one thread."""
