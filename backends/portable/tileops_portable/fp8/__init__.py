"""Conversion to FP8."""
