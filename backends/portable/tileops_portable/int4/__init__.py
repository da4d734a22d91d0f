"""Products with INT4 weights."""
