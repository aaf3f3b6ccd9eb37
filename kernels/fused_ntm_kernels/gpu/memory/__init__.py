"""The memory equations of the NTM paper, and the kernels of the four memory ops."""
