"""Code generation: from an ATen graph to fused kernels."""
