"""Prefetch, placement on a mesh, and saved state."""
