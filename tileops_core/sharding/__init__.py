"""Calls on DTensors. The rest is imported at the first: DTensor loads slowly, or may be absent."""


def is_dtensor(x: object) -> bool:
    return type(x).__name__ == "DTensor"
