"""The commands: `python -m experiments.NAME` in a checkout, `nextitem NAME` once installed."""
