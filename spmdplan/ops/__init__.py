"""Fused operations, each with its plain formula, its declared cost and its kernels."""
