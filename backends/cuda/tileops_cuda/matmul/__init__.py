"""Dense, FP8, grouped and convolving matrix products on Hopper."""
