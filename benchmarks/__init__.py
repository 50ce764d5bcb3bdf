"""Measurements. Run each from the root of the repository, with nothing else running."""
