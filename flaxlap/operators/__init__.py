"""Differential operators of physics and probability, each in one forward pass."""

from flaxlap.operators._diffusion import diffusion_generator
from flaxlap.operators._kinetic import kinetic_energy
from flaxlap.operators._spins import spin_energy

__all__ = ["diffusion_generator", "kinetic_energy", "spin_energy"]
