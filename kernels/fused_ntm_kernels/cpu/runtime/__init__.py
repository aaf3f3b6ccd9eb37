"""The JIT pipeline, the compile cache, the FFI, and launching on torch's threads."""
