// The host function needs nothing of it.
