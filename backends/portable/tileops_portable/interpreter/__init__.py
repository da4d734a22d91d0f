"""Run a traced tile program on the CPU with NumPy, one block after another.

It finds mistakes in indexing, masking and arithmetic. Layouts and synchronisation do not exist
at this level, so it cannot find mistakes in those.
"""
