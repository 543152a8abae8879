"""Renders tables and plots, and writes output files."""
