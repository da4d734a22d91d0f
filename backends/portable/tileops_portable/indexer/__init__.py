"""DeepSeek's lightning indexer."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    index_scores="scores:IndexScores",
    topk_indices="topk:TopKIndices",
)
