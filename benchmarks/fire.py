"""Times FiRE's own model beside its hand-written Laplacian, on a chain of hydrogen atoms.

pip install einops folx jaxtyping pyscf pyyaml
python -m benchmarks.fire --clone=PATH   # of MScherbela/sparse_wf
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import flaxlap
from benchmarks import measure

_CLONE = flags.DEFINE_string("clone", None, "The folder of the clone.", required=True)
_ATOMS = flags.DEFINE_integer("atoms", 96, "The length of the chain, which has 1.8 bohr between atoms.")
_WALKERS = flags.DEFINE_integer("walkers", 4, "The batch.")
_EXPLAIN = flags.DEFINE_bool("explain", False, "Print the plan too.")


def main(_: list[str]) -> None:
    sys.path.append(str((clone := pathlib.Path(_CLONE.value)) / "src"))
    import pyscf
    import yaml
    from sparse_wf.model.wave_function import MoonLikeWaveFunction

    count, rng = _ATOMS.value, np.random.default_rng(0)
    molecule = pyscf.gto.M(atom=[("H", (1.8 * i, 0, 0)) for i in range(count)], unit="bohr")
    options = yaml.safe_load((clone / "config/default.yaml").read_text())["model_args"]
    model = MoonLikeWaveFunction.create(molecule, **options)
    homes = molecule.atom_coords()[np.r_[0:count:2, 1:count:2]]
    walkers = jnp.asarray(homes + 0.5 * rng.normal(size=(_WALKERS.value, count, 3)), jnp.float32)
    sizes = jax.tree.map(lambda n: int(n.max()), jax.jit(jax.vmap(model.get_static_input))(walkers))
    # Some factors start at zero, which would hide their derivatives from the check.
    noisy = lambda x: x + 0.01 * rng.normal(size=x.shape).astype(x.dtype)
    params = jax.tree.map(noisy, model.init(jax.random.key(0), walkers[0]))

    log_psi = lambda r, params: model(params, r, sizes)
    if _EXPLAIN.value:
        print(flaxlap.explain(log_psi, walkers[0], params))
    methods = {
        "flaxlap": flaxlap.operators.kinetic_energy(log_psi),
        "by hand": lambda r, params: model.kinetic_energy(params, r, sizes),
    }
    programs = {
        name: measure.compiled(jax.vmap(fn, (0, None)), walkers, params) for name, fn in methods.items()
    }
    measure.checked_errors("flaxlap", [programs["flaxlap"].run()], [np.asarray(programs["by hand"].run())])
    seconds = measure.best_seconds(programs, rounds=9)
    rows = [
        {
            "method": name,
            "ms": f"{1e3 * seconds[name]:.0f}",
            "temporary MiB": f"{x.temporary_bytes / 2**20:.0f}",
        }
        for name, x in programs.items()
    ]
    print(measure.table(rows))


if __name__ == "__main__":
    app.run(main)
