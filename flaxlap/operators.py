"""Differential operators of physics and probability, each in one forward pass."""

from flaxlap._src.operators.diffusion import diffusion_generator
from flaxlap._src.operators.kinetic import kinetic_energy
from flaxlap._src.operators.spins import spin_energy

__all__ = ["diffusion_generator", "kinetic_energy", "spin_energy"]
