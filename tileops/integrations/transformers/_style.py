"""The base of the classes that run one kind of transformers' modules on TileOPs."""

from typing import Any, ClassVar

from torch import nn


class Style(nn.Module):
    """Goes in front of the model's own class, so `isinstance` keeps its answers."""

    op: ClassVar[str]

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Why a module of a recognised class must stay as it is."""
        return None
