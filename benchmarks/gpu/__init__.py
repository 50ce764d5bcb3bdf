"""Checks and times the CUDA path."""
