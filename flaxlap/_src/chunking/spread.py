"""Tells how a batch lies on the devices, as far as tracing can know."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Spread:
    """A run is a stretch of consecutive samples that is sure to lie on one device."""

    runs: int = 1  # The devices may have cut the batch into this many equal runs.
    certain: int = 1  # At least this many of the runs are on different devices.
    sharding: NamedSharding | None = None  # Each chunk is held to this, where only one layout makes sense.

    @staticmethod
    def of(batch: Any) -> "Spread":
        """Returns the finest spread among the arrays of `batch`, which share their first axis."""
        spreads = [_spread_of_array(x) for x in jax.tree.leaves(batch)]
        return max(spreads, key=lambda spread: spread.runs)

    def per_run(self, per_device: int) -> int:
        """Turns a bound on the samples of one device into a bound on those of one run."""
        return max(1, per_device * self.certain // self.runs)

    def constrain(self, x: jax.Array) -> jax.Array:
        """Keeps the first axis of `x` spread over the devices, and leaves the others to the compiler."""
        if self.sharding is None:
            return x
        other_axes = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
        layout = PartitionSpec(self.sharding.spec[0], *other_axes)
        return jax.lax.with_sharding_constraint(x, self.sharding.update(spec=layout))


def _spread_of_array(x: jax.Array) -> Spread:
    aval = jax.typeof(x)
    mesh = jax.sharding.get_abstract_mesh() if aval.sharding.mesh.empty else aval.sharding.mesh
    explicit_axes = jax.tree.leaves(tuple(aval.sharding.spec)[:1])
    explicit_devices = math.prod(mesh.shape[name] for name in explicit_axes)
    # Where the compiler chooses the layout, any of the automatic axes may hold the batch.
    automatic_axes = [name for name in mesh.auto_axes if mesh.shape[name] > 1]
    automatic_sizes = [mesh.shape[name] for name in automatic_axes]
    devices = explicit_devices * math.prod(automatic_sizes)

    samples = aval.shape[0]
    if jax.export.is_symbolic_dim(samples):
        runs = devices if samples % devices == 0 else 1
    else:
        runs = math.gcd(devices, max(1, samples))

    if explicit_devices == 1 and automatic_sizes == [runs]:
        return Spread(runs, runs, NamedSharding(mesh, PartitionSpec(*automatic_axes)))
    fewest_devices = explicit_devices if explicit_devices > 1 else min(automatic_sizes, default=1)
    return Spread(runs, math.gcd(runs, fewest_devices))
