"""The sanitizer and the compile report, which check Triton kernels without a GPU."""
