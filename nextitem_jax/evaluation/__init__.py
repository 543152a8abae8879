"""Held-out metrics: accuracy, its slices, the properties of top-K recommendations, and simple baselines."""
