"""The jitted entry points: training and evaluation."""
