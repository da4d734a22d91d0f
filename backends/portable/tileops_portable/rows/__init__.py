"""Ops on rows and on elements."""
