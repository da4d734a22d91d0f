"""Run Hugging Face models on TileOPs. Importing this registers `attn_implementation="tileops"`."""

from tileops.integrations.transformers._loading import register as _register
from tileops.integrations.transformers._patch import patch
from tileops.integrations.transformers._pretrained import from_pretrained
from tileops.integrations.transformers._report import report

__all__ = ["from_pretrained", "patch", "report"]

_register()
