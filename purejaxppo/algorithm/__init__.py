"""One PPO update in plain JAX. Start reading at `update.py`."""
