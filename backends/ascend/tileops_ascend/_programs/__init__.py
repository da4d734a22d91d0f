"""The tile programs. They import only tilelang-ascend, which may be in another process.

Each module's `build` takes the sizes and dtypes that are fixed at compile time.
"""
