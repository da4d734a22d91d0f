"""Matrix products, on the cube cores."""
