"""SIMD vectors, strided views, elementary functions and matmuls, specific to no model."""
