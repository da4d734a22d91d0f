"""Choose among a kernel's configurations by measuring them, on any backend."""
