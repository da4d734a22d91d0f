"""Attention whose cost grows more slowly than the square of the length."""
