"""The parts of blocks that have weights. Each file holds a spec, and the layer that the spec builds."""
