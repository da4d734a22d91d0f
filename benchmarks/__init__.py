"""Measurements and sweeps, and the tables that the manual makes of their results."""
