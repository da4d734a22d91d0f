"""Styles for PyTorch's `parallelize_module` that split quantised layers, and experts.

Packed weights are no DTensors. Each rank is left with a smaller layer of the same kind, and only
its input, its output and its parameters are placed.
"""

from tileops.parallel._experts import ExpertParallel, ExpertTensorParallel
from tileops.parallel._linear import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "ExpertParallel", "ExpertTensorParallel", "RowwiseParallel"]
