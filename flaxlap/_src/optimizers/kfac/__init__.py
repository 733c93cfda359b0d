"""Kronecker-factored curvature."""
