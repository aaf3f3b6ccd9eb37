"""The definition of every op in plain PyTorch: the tests' oracle, and the backend for other devices.

Equation numbers are those of Graves, Wayne and Danihelka, "Neural Turing Machines", arXiv:1410.5401.
Each equation has the same function name here and in the GPU and CPU kernels.
"""

from fused_ntm.reference.functional import address, content_weights, gru_cell, lstm_cell, read, write

__all__ = ["address", "content_weights", "gru_cell", "lstm_cell", "read", "write"]
