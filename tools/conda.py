"""Installs a conda-forge lock with nothing but Python: conda.py LOCK PREFIX.

A lock has one `subdir/file#sha256` line per package and no address, so that it works with any mirror.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import importlib
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import types
import typing

ROOT = pathlib.Path(__file__).resolve().parent.parent
CHANNEL = os.environ.get("FLAXLAP_CONDA_CHANNEL", "conda-forge")
_USER_CACHE = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
CACHE = pathlib.Path(os.environ.get("FLAXLAP_CACHE") or _USER_CACHE / "flaxlap").absolute()


def install_once(
    lock: pathlib.Path, installer: typing.Callable[[pathlib.Path, pathlib.Path], None]
) -> pathlib.Path:
    """The cache's folder for `lock`, filled by `installer(lock, folder)` unless it is complete."""
    folder = CACHE / f"{lock.stem}-{hashlib.sha256(lock.read_bytes()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            print(f"Installing {lock.stem} in {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            installer(lock, folder)
            (folder / ".complete").touch()
    return folder


def _pip_install(lock: pathlib.Path, target: pathlib.Path) -> None:
    with contextlib.ExitStack() as stack:
        python = sys.executable
        if importlib.util.find_spec("pip") is None:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            if subprocess.run([python, "-m", "venv", scratch], stdout=sys.stderr).returncode:
                sys.exit(f"{python} has neither pip nor venv. Install one of them, and run this again.")
            python = f"{scratch}/bin/python"
        options = ["--quiet", "--no-deps", "--require-hashes", "--only-binary=:all:", f"--target={target}"]
        subprocess.run([python, "-m", "pip", "install", *options, "-r", lock], stdout=sys.stderr, check=True)


def import_rattler() -> types.ModuleType:
    """The conda client py-rattler, at its pinned version."""
    sys.path.insert(0, str(install_once(ROOT / "third_party/pypi/rattler.lock", _pip_install)))
    return importlib.import_module("rattler")


def install(lock: pathlib.Path, prefix: pathlib.Path) -> None:
    rattler = import_rattler()
    channel = rattler.Channel(CHANNEL).base_url.rstrip("/")
    records = []
    for line in lock.read_text().split():
        path, sha256 = line.split("#")
        subdir, file = path.split("/")
        name, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
        package = rattler.PackageRecord(
            name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        records.append(rattler.RepoDataRecord(package, file, f"{channel}/{path}", channel))
    asyncio.run(rattler.install(records, prefix.absolute(), cache_dir=CACHE / "conda", show_progress=False))


if __name__ == "__main__":
    install(*map(pathlib.Path, sys.argv[1:]))
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down.
