"""What quantised checkpoints hold, for the loader and for the tuner. It needs no transformers."""
