"""Addressing, reading and writing: their equations, and the kernels of the four memory ops."""
