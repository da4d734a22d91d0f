"""One program for dense, packed and paged attention, and for dense and sparse latent attention."""
