"""Runs a plan on jets."""
