"""DeepSeek's latent and sparse attention."""

from tileops_core.spec import Spec
from tileops_core.specs.latent.index_scores import IndexScores
from tileops_core.specs.latent.mla_decode import MLADecode
from tileops_core.specs.latent.pack_mla_cache import PackMLACache
from tileops_core.specs.latent.sparse_mla import SparseMLA, SparseMLABackward
from tileops_core.specs.latent.topk_indices import TopKIndices

SPECS: tuple[Spec, ...] = (
    MLADecode(),
    IndexScores(),
    TopKIndices(),
    SparseMLA(),
    SparseMLABackward(),
    PackMLACache(),
)
