"""Kernels for sm_90: TMA loads, WGMMA, and warpgroups with roles."""
