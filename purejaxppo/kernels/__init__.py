"""Optional replacements for the rollout and the epochs; `selection` chooses among them."""
