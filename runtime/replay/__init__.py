"""Replays traces through the real scheduler, cache and router, with a cost model as the worker."""
