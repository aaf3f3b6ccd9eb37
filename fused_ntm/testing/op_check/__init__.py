"""`check_op`: an op's values and gradients against its reference in float64."""
