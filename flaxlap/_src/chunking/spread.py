"""How a batch lies on the devices, as far as tracing can tell."""

import dataclasses
import math

import jax
from jax.sharding import NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Spread:
    runs: int = 1  # the devices may have cut it into this many equal runs
    certain: int = 1  # at least this many of the runs are on different devices
    sharding: NamedSharding | None = None  # to insist on, for each chunk

    @staticmethod
    def of(x: jax.Array) -> "Spread":
        sharding = jax.typeof(x).sharding
        mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
        explicit = math.prod(mesh.shape[name] for name in jax.tree.leaves(tuple(sharding.spec)[:1]))
        # Where the compiler chooses the layout, any of the automatic axes may hold the batch.
        automatic = {name: mesh.shape[name] for name in mesh.auto_axes if mesh.shape[name] > 1}
        runs = explicit * math.prod(automatic.values())
        if jax.export.is_symbolic_dim(x.shape[0]):
            runs = runs if x.shape[0] % runs == 0 else 1
        else:
            runs = math.gcd(runs, max(1, len(x)))
        if len(automatic) == 1 and runs in automatic.values() and explicit == 1:
            return Spread(runs, runs, NamedSharding(mesh, PartitionSpec(*automatic)))
        return Spread(runs, math.gcd(runs, explicit if explicit > 1 else min(automatic.values(), default=1)))

    def per_run(self, per_device: int) -> int:
        return max(1, per_device * self.certain // self.runs)

    def constrain(self, x: jax.Array) -> jax.Array:
        if self.sharding is None:
            return x
        layout = PartitionSpec(self.sharding.spec[0], *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return jax.lax.with_sharding_constraint(x, self.sharding.update(spec=layout))
