"""TileOPs inside other libraries. Each submodule imports its library; this package none."""
