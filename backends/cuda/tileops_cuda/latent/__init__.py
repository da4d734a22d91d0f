"""DeepSeek's latent attention and its lightning indexer, on Hopper."""
