"""Compile programs before they are needed, and side by side."""
