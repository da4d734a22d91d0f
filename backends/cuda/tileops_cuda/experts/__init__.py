"""A mixture of experts on Hopper."""
