"""Builds the wheel of the current commit in two checkouts at different paths, and compares the bytes."""

import hashlib
import pathlib
import subprocess
import sys
import tempfile
import zipfile

ROOT = pathlib.Path(__file__).resolve().parent.parent


def build(checkout: pathlib.Path, options: list[str]) -> tuple[str, dict[str, bytes]]:
    """The wheel's hash and its files. Each checkout has its own Bazel outputs and its own compilers."""
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    bazel = checkout / "tools/bazel"
    try:
        subprocess.run([bazel, "build", "//:wheel", "--disk_cache=", *options], cwd=checkout, check=True)
        [path] = (checkout / "bazel-bin/wheel").glob("*.whl")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        print(f"{digest}  {path}", flush=True)
        with zipfile.ZipFile(path) as wheel:
            return digest, {name: wheel.read(name) for name in wheel.namelist()}
    finally:
        subprocess.run([bazel, "clean", "--expunge"], cwd=checkout)


def main(options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        one, one_files = build(pathlib.Path(scratch, "one"), options)
        other, other_files = build(pathlib.Path(scratch, "another/longer/path"), options)
    if one != other:
        names = sorted({name for name, _ in one_files.items() ^ other_files.items()})
        sys.exit(f"The wheels differ in: {', '.join(names) or 'their zip headers'}")
    print("The two wheels are identical.")


if __name__ == "__main__":
    main(sys.argv[1:])
