"""DeepSeek's latent attention, dense and sparse, and its lightning indexer."""
