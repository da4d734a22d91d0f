"""`ascend-sim`: the real compiler's output, built against its simulator and run on the CPU."""
