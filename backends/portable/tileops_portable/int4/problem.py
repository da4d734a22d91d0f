"""The sizes of a `gemm_int4` call, as its programs see them."""

import math

from tileops.backend import Call
from tileops_portable.target import dtype_name


class Int4Problem:
    def __init__(self, call: Call) -> None:
        a = call.tensors["a"]
        self.device = call.device
        self.dtype = dtype_name(a.dtype)
        self.has_bias = "bias" in call.tensors
        self.m = math.prod(a.shape[:-1])
        self.n: int = call.options["n"]
        self.k: int = call.options["k"]
        self.group_size: int = min(call.options["group_size"], self.k)

    def span(self, most: int) -> int:
        """The longest aligned run of columns, up to `most`, that never crosses a group's end."""
        return most if self.group_size == self.k else math.gcd(self.group_size, most)
