"""C++ SIMD kernels. The sources are in csrc/, and `pip install` builds them as `_native`."""
