"""Converts trained variables and histories to queries, scorers and top-K items."""
