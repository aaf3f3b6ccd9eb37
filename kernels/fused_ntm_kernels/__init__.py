"""The kernels behind fused-ntm: tensors in, tensors out, no autograd.

``gpu`` (Triton) and ``cpu`` (Numba) both implement ``interface.Kernels``. Launchers check
nothing, so call them through ``fused_ntm``.
"""
