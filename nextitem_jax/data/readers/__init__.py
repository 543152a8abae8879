"""Readers that convert external tables (files and data frames) to `Interactions`."""
