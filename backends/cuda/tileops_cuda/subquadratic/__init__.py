"""The gated delta rule on Hopper."""
