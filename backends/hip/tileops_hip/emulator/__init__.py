"""Run the HIP source and the launchers that TileLang generates for gfx942 on the CPU."""
