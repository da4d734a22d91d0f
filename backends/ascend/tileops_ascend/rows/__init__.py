"""Ops on rows and on elements, on the vector cores."""
