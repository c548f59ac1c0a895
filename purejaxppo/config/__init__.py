"""`Config`, its fields and their checks. `fields` loads without JAX, for the command line."""
