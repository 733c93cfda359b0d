"""Layers that neural wave functions need and Flax lacks."""

from flaxlap._src.nnx.wave_layers import Merge, PairBiasAttention, attention, merge

__all__ = ["Merge", "PairBiasAttention", "attention", "merge"]
