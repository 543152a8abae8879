"""Optimization: the objective, the train step and the training loop. It accesses no file."""
