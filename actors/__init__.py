"""Thin Ray shells around the router, the schedulers and the workers, and their launch."""
