"""Modules that own parameters and run on TileOPs."""

from tileops.layers._linear import Linear
from tileops.layers._norm import RMSNorm

__all__ = ["Linear", "RMSNorm"]
