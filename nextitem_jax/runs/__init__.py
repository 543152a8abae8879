"""The run directory and its lifecycle: training, resuming, loading and blending."""
