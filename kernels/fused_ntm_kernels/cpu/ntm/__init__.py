"""The NTM's sequence kernels: all time steps in one forward and one backward launch."""
