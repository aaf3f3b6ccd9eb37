"""Baselines written in PyTorch."""
