"""The product with INT4 weights, on every card from Ampere on."""
