"""The scheduler's side: sequences, batching and routing. No tensors."""
