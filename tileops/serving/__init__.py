"""The calls that serving a model makes, for `tileops tune`. It has no public names."""
