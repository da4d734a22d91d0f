"""What the programs are written with. They import only this and tilelang-ascend, which may be in
another process.

A program is a function of a `Program`, and of the sizes and dtypes that are fixed at compile time.
"""
