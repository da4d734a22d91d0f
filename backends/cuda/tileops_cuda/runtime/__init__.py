"""Launch compiled programs with the NVIDIA driver alone. Nothing here imports TileLang."""
