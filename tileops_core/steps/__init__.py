"""A launch as data: views of tensors, the steps that use them, and the one executor of those."""
