"""What a step on a GPU costs the host."""
