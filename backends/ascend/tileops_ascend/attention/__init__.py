"""Every kind of attention, and writing to its cache."""
