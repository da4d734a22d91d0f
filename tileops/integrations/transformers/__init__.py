"""Run Hugging Face models on TileOPs. Importing this registers `attn_implementation="tileops"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from tileops.integrations.transformers._attention import IMPLEMENTATION as _IMPLEMENTATION
from tileops.integrations.transformers._attention import attend as _attend
from tileops.integrations.transformers._mask import describe_mask as _describe_mask
from tileops.integrations.transformers._patch import patch, report

__all__ = ["patch", "report"]

AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
