"""Plots of runs. Each function returns a matplotlib figure, and none needs a display."""

from fused_ntm.plots.curves import learning_curves
from fused_ntm.plots.runs import generalisation, save_all, sequence

__all__ = ["generalisation", "learning_curves", "save_all", "sequence"]
