"""Routing tokens to experts and back."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    moe_route="route:MoeRoute",
    moe_route_backward="route:MoeRouteBackward",
    moe="moe:Moe",
    moe_dispatch="dispatch:MoeDispatch",
    moe_combine="combine:MoeCombine",
    moe_gate_backward="gate_backward:MoeGateBackward",
)
