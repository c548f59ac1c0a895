"""The host's side of `gymnasium_suite`: vector environments, stepped in NumPy."""
