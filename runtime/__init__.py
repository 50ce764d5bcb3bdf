"""The engine. `scheduling` has no tensors; `worker` and `models` hold them; `step` passes between."""
