"""`tileops check`: one verdict on one kernel, which need not be in any plugin."""
