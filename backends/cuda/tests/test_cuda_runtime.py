"""What the runtime asks of the driver, here a mock one, for programs that nvcc has built."""

import json
import struct

import pytest

pytestmark = pytest.mark.compile

PROGRAMS = """
import tilelang.language as T

def clustered(waits):
    rows, step = T.dynamic("rows"), T.dynamic("step", "int64")
    X = T.StridedTensor((rows, 64), (step, 1), "int32")

    @T.prim_func
    def program(x: X, by: T.float32, wide: T.int64):
        with T.ClusterKernel(rows * 2, 3, threads=64, cluster_dims=2) as (row, _):
            shared = T.alloc_shared((16384,), "int32")
            if waits:
                T.pdl_sync()
            T.fill(shared, T.cast(by * wide, "int32"))
            for i in T.Parallel(64):
                x[row, i] = shared[x[row, i]]

    return program
"""
SCRIPT = """
import json, threading, torch
from tileops.backend import Program, Steps, View
from tileops_core import plans
from tileops_core.steps.executor import make_launcher
from tileops_core.steps.views import Base

def launcher(x, change=lambda view: view, waits=False, device=0):
    steps = Steps()
    view = change(View.of(Base("input", "x", tuple(x.shape), x.stride(), x.dtype)))
    steps.launch(Program("toy:clustered", (("waits", waits),)), x=view, by=0.5, wide=1 << 40)
    return make_launcher(steps, ["x"], [], x.device, replace(H100, device_index=device).load)

def say(**fields):
    print(json.dumps(fields), flush=True)

def context():
    driver.cuCtxGetCurrent(ctypes.byref(found := ctypes.c_size_t()))
    return found.value

sizes = ctypes.c_char_p.in_dll(driver, "sizes")
sizes.value = kept = b"84488"
x, small = torch.zeros(7, 64, dtype=torch.int32), torch.zeros(9, 512, dtype=torch.uint8)
say(case="whole", at=x.data_ptr())
(whole := launcher(x))(x)
say(case="grown")
whole(x[:5])
say(case="view", at=small.data_ptr())
launcher(small, lambda view: view[2:, 128:384].view(torch.int32), waits=True)(small)
say(case="other device")
launcher(x, device=1)(x)
say(context=context())
say(case="new thread")
(thread := threading.Thread(target=whole, args=(x,))).start()
thread.join()
for case, wrong in (("failure", x), ("wrong dtype", x.float())):
    ctypes.c_int.in_dll(driver, "fail_next_launch").value = wrong is x
    try:
        whole(wrong)
    except RuntimeError as error:
        say(case=case, error=str(error))

sizes.value = kept = b"mm"
a, b = (torch.zeros(rows, 264, dtype=torch.bfloat16)[:, :256] for rows in (512, 1024))
say(case="descriptors", a=a.data_ptr(), b=b.data_ptr())
tileops.functional.gemm(a, b)

class Other(torch.Tensor): ...

x = torch.zeros(4, 8)
kinds = [x, x.clone(), torch.nn.Parameter(x), x.T, x.T.contiguous(), x.view(2, 16), x[None]]
kinds += [x[:, :4], x[:, 1:5], x[:, 4:], x[0, 0]]
kinds += [x.int(), x.bool(), x.to(torch.int8), x.to(torch.float8_e4m3fn)]
calls = [(t,) for t in kinds] + [(None, x), (x, None), (x, x), (x, kinds[2]), (None,), ()]
groups = [[[f(c) == f(d) for d in calls] for c in calls] for f in (plans.describe, plans.layouts)]
odd = [x.as_subclass(Other), x.to("meta"), x.to_sparse(), 1.5, x.view(4, 8, *[1] * 300)]
say(
    case="keys",
    native=plans.describe is not plans._describe,
    groups=groups,
    tracked=[[bool(f(call)[0]) for call in calls] for f in (plans.describe, plans.layouts)],
    odd=[plans.describe((x, each)) for each in odd],
)
"""


@pytest.fixture(scope="module")
def seen(with_mock_driver, tmp_path_factory):
    """Each case's own line, and then the driver's."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "toy.py").write_text(PROGRAMS)
    cases = {}
    for line in map(json.loads, with_mock_driver(SCRIPT, PYTHONPATH=str(folder)).splitlines()):
        if "case" in line:
            lines = cases[line["case"]] = []
        lines.append(line)
    return cases


def test_a_launch_has_its_sizes_and_parameters(seen):
    own, reserved, launch = seen["whole"]
    (half,) = struct.unpack("i", struct.pack("f", 0.5))
    assert reserved == {"allow": 65536} and launch["shared"] == 65536
    assert (launch["grid"], launch["block"], launch["cluster"]) == ([14, 3], 64, 2)
    assert launch["parameters"] == [own["at"], half, 7, 64, 1 << 40]


def test_a_whole_tensor_brings_its_own_sizes(seen):
    _, launch = seen["grown"]
    assert launch["grid"] == [10, 3]


def test_a_view_has_its_offset_dtype_and_strides(seen):
    own, _, launch = seen["view"]
    address, _, rows, step, _ = launch["parameters"]
    assert (address - own["at"], rows, step) == (2 * 512 + 128, 7, 128)


def test_only_a_kernel_that_waits_for_its_inputs_starts_early(seen):
    assert [seen[case][-1]["early"] for case in ("whole", "view")] == [0, 1]


def test_each_device_has_its_own_module_and_the_current_one_stays(seen):
    _, reserved, launch, after = seen["other device"]
    assert reserved == {"allow": 65536} and launch["loaded_in"] == launch["context"] == 101
    assert after == {"context": 100} and seen["new thread"][1]["context"] == 100


def test_errors_are_raised(seen):
    assert "out of luck, while launching clustered_kernel" in seen["failure"][0]["error"]
    assert "dtype" in seen["wrong dtype"][0]["error"]


def test_tma_descriptors_describe_the_operands(seen):
    own, _, launch, *_ = seen["descriptors"]
    assert launch["parameters"] == [[own["a"], 256, 512, 528], [own["b"], 256, 1024, 528]]


def test_native_keys_tell_apart_just_what_pythons_do(seen):
    (found,) = seen["keys"]
    assert found["native"] and found["odd"] == [None] * 5
    assert found["groups"][0] == found["groups"][1] and found["groups"][0][0][:3] == [1, 1, 0]
    assert found["tracked"][0] == found["tracked"][1] and sum(found["tracked"][0]) == 2
