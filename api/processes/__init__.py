"""The API processes, which share one port, and what the main process does for them."""
