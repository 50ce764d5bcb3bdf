"""The worker's side: device memory, the forward pass and sampling."""
