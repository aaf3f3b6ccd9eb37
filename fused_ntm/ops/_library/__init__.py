"""Shared by all ops: their interface, `torch.library` registration, autograd and the dispatch cache."""
