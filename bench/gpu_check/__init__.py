"""`make gpu-check` and `make gpu-publish`. See docs/internals/gpu-kernels.md."""
