"""The model and the work that `tileops demo --random` compares."""
