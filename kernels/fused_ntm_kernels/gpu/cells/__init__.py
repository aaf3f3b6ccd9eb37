"""The cells: one file of equations each, their dispatch, and the kernels of a single step."""
