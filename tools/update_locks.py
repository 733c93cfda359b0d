"""Renews the locks under third_party/: update_locks.py [--upgrade] [NAME...], by default all of them.

A Python package keeps its pin if that still fits, unless you give --upgrade.
"""

import asyncio
import pathlib
import subprocess
import sys

import conda

THIRD_PARTY = conda.ROOT / "third_party"
# The Java-only tools among Bazel's dependencies, which this project does not use.
UNUSED = {"ijar", "singlejar"}

CONDA = {
    "bazel": ["bazel ==8.7.0", "openjdk 21.*"],
    # The newest compiler whose code CUDA 12 drivers load. PyPI has nvcc only for CUDA 13.
    "cuda": [
        "cuda-nvcc-tools 12.9.*",
        "cuda-nvcc-dev_linux-64 12.9.*",
        "cuda-cudart-static_linux-64 12.9.*",
        "cuda-cudart-dev_linux-64 12.9.*",
        "cuda-nvvm-impl 12.9.*",
    ],
    # The sysroot sets the oldest glibc that the wheel runs on.
    "gcc": ["gxx_impl_linux-64 ==13.4.0", "sysroot_linux-64 ==2.17"],
    "python_3_11": ["python 3.11.*"],
    "python_3_12": ["python 3.12.*", "uv"],
}

# Each lock is compiled from the .in file beside it. Those in PROJECT also take pyproject.toml's
# dependencies, with the extras given here.
PROJECT = {
    "jax_0_8": ("3.11", ["test"]),
    "jax_0_11": ("3.12", ["test"]),
    "jax_0_12": ("3.12", ["benchmark", "dev", "examples", "netket", "test"]),
    "jax_next": ("3.12", ["test"]),
    "runtime": ("3.12", []),
}


async def solve(specs: list[str]) -> list[str]:
    rattler = conda.import_rattler()
    gateway = rattler.Gateway(cache_dir=conda.CACHE / "repodata")
    where = dict(sources=[conda.CHANNEL], platforms=["linux-64", "noarch"])
    # The first package is chosen outside the solver, so that its unused dependencies can be left out.
    [found, *_] = await gateway.query(**where, specs=specs[:1], recursive=False)
    first = max(found, key=lambda record: (record.version, record.build_number))
    needed = [rattler.MatchSpec(spec) for spec in first.depends if spec.split()[0] not in UNUSED]
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in [("__glibc", "2.28"), ("__linux", "4.18"), ("__unix", "0")]
    ]
    rest = await rattler.solve(**where, specs=needed + specs[1:], gateway=gateway, virtual_packages=system)
    records = {record.name.normalized: record for record in [*rest, first]}
    return [f"{r.subdir}/{r.file_name}#{r.sha256.hex()}\n" for _, r in sorted(records.items())]


def compile_requirements(source: pathlib.Path, upgrade: bool) -> None:
    uv = conda.install_once(THIRD_PARTY / "conda/python_3_12.lock", conda.install) / "bin/uv"
    command = [uv, "pip", "compile", source, "--output-file", source.with_suffix(".lock")]
    command += ["--upgrade"] * upgrade
    command += ["--generate-hashes", "--no-header", "--no-annotate", "--quiet", "--only-binary=:all:"]
    command += ["--python", uv.with_name("python3"), "--python-platform=x86_64-manylinux_2_28"]
    if source.stem in PROJECT:
        python, extras = PROJECT[source.stem]
        command += [conda.ROOT / "pyproject.toml", f"--python-version={python}"]
        command += [f"--extra={extra}" for extra in extras]
        command += ["--override", source] * (source.stem == "jax_next")  # beyond the project's bounds
    else:
        command.append("--no-deps")
    subprocess.run(command, check=True)


def main(arguments: list[str]) -> None:
    names = [argument for argument in arguments if argument != "--upgrade"]
    sources = {source.stem: source for source in sorted(THIRD_PARTY.glob("*/*.in"))}
    known = [*CONDA, *sources]
    if unknown := set(names) - set(known):
        sys.exit(f"No lock is called {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}.")
    for name in names or known:
        if name in CONDA:
            (THIRD_PARTY / f"conda/{name}.lock").write_text("".join(asyncio.run(solve(CONDA[name]))))
        else:
            compile_requirements(sources[name], "--upgrade" in arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
