"""Compare a tiny model of every architecture in transformers with and without TileOPs."""
