"""Triton kernels. They also run on CPU tensors under TRITON_INTERPRET=1, which is how CI checks them."""
