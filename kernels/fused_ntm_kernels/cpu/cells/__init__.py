"""The LSTM, GRU and feedforward cells: their equations, and the kernels of a single step."""
