"""The sequence kernels of a recurrent layer: all time steps in one forward and one backward launch."""
