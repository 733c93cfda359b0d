"""Differential operators of physics and probability."""
