"""The start of each script that runs on the mock driver."""

import ctypes
from dataclasses import replace

import tileops
from tileops_core.registry import registry
from tileops_cuda.target import CudaTarget

driver = ctypes.CDLL("libcuda.so.1")
H100 = CudaTarget(132, 227 << 10, (9, 0))
mock = {"name": "mock", "device_type": "cpu", "auto": False, "probe": lambda: None}
registry().add(replace(registry().backends["cuda"], **mock, target_of=lambda device: H100))
tileops.set_backend("mock")
