"""Attention, the merge of its results, and writing to its cache."""
