"""Timers for the tuner's tests. Its subprocess imports them from here."""

import os


def time_by_formula(call, measurement):
    """Forward favors large blocks and backward reduce-scatter. Fused takes 50 + T, and cuDNN 3 T or T."""
    candidate, mode, length, _ = measurement
    if length <= 4 and candidate == "cudnn":
        call()
    if candidate == "fused":
        return 50.0 + length
    if candidate == "cudnn":
        return float(length if mode == "inference" else 3 * length)
    return 1 / candidate.units_per_program if mode == "forward" else 1.0 - candidate.reduce_scatter / 2


def time_with_failures(call, measurement):
    """One candidate crashes its process."""
    if getattr(measurement.candidate, "reduce_scatter", False):
        os._exit(3)
    return time_by_formula(call, measurement)
