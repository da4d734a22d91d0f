"""Time the host's part of `attention` when each call has one more key, as in eager decoding."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileops.functional import attention
from tileops_core.disk_cache import write_output
from tileops_core.provenance import provenance
from tileops_core.timing import host_seconds

LENGTHS = range(1000, 4100)
CALLS = 256
"""In one sample, so that each sample has its share of new plans."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    device = torch.device("cuda")
    q = torch.randn(1, 1, 32, 128, dtype=torch.bfloat16, device=device)
    cache = torch.randn(1, LENGTHS.stop, 8, 128, dtype=q.dtype, device=device)
    heads_first = q.transpose(1, 2)
    ours: Iterator[Tensor] = iter([cache[:, :length] for length in LENGTHS])
    theirs = iter([cache[:, :length].transpose(1, 2) for length in LENGTHS])

    def sdpa() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan each length anew.
            return F.scaled_dot_product_attention(
                heads_first, k := next(theirs), k, enable_gqa=True
            )

    contenders = {"TileOPs": lambda: attention(q, k := next(ours), k), "SDPA": sdpa}
    torch.testing.assert_close(contenders["TileOPs"](), sdpa().transpose(1, 2), atol=1e-2, rtol=0)
    seconds = host_seconds(contenders, device, len(LENGTHS) // CALLS, CALLS)
    print(text := json.dumps(provenance(device) | {"host_seconds": seconds}, indent=1))
    if arguments.json:
        write_output(arguments.json, text.encode())


if __name__ == "__main__":
    main()
