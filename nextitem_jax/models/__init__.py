"""Linen modules: the model interface, shared layers, and one module per paper."""
