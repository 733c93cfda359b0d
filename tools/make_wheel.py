"""Writes a wheel whose bytes depend only on the names and contents of its files."""

import argparse
import base64
import hashlib
import pathlib
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterator
from typing import Any

_WRITTEN_KEYS = {
    *("name", "dynamic", "description", "readme", "license", "license-files", "requires-python"),
    *("dependencies", "optional-dependencies", "keywords", "classifiers", "urls"),
}


def metadata(project: dict[str, Any], version: str, licenses: list[str], readme: str) -> str:
    """The core metadata for the [project] table of a pyproject.toml."""
    if unknown := project.keys() - _WRITTEN_KEYS:
        sys.exit(f"tools/make_wheel.py does not write these keys of [project] yet: {sorted(unknown)}")
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", project["name"]),
        ("Version", version),
        ("Summary", project["description"]),
        ("License-Expression", project["license"]),
        ("Requires-Python", project["requires-python"]),
        ("Description-Content-Type", "text/markdown"),
        ("Keywords", ",".join(project.get("keywords", []))),
        *(("Classifier", classifier) for classifier in project.get("classifiers", [])),
        *(("Project-URL", f"{label}, {url}") for label, url in project.get("urls", {}).items()),
        *(("License-File", name) for name in licenses),
        *(("Requires-Dist", requirement) for requirement in project["dependencies"]),
    ]
    for extra, requirements in project.get("optional-dependencies", {}).items():
        fields.append(("Provides-Extra", extra))
        for requirement in requirements:
            spec, _, marker = requirement.partition(";")
            condition = f"({marker.strip()}) and " if marker else ""
            fields.append(("Requires-Dist", f'{spec}; {condition}extra == "{extra}"'))
    return "".join(f"{key}: {value}\n" for key, value in fields if value) + "\n" + readme


def read_all(pairs: list[str]) -> Iterator[tuple[str, bytes]]:
    """The contents of each NAME=PATH, where a folder stands for all the files in it."""
    for pair in pairs:
        name, path = pair.split("=", 1)
        root = pathlib.Path(path)
        for file in [root, *root.rglob("*")]:
            if file.is_file():
                yield (name / file.relative_to(root)).as_posix(), file.read_bytes()


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, required=True, help="the folder for the wheel")
    parser.add_argument("--pyproject", type=pathlib.Path, required=True)
    parser.add_argument("--platform", required=True)
    parser.add_argument("--files", nargs="*", metavar="NAME=PATH", default=[])
    parser.add_argument("--licenses", nargs="*", metavar="NAME=PATH", default=[])
    parser.add_argument("--embedded", nargs="*", metavar="SPDX", default=[], help="what the libraries link")
    args = parser.parse_args()

    root = args.pyproject.parent
    project = tomllib.loads(args.pyproject.read_text("utf-8"))["project"]
    project["license"] = " AND ".join([project["license"], *args.embedded])
    files = dict(sorted(read_all(args.files)))
    [version] = re.findall(r'^__version__ = "(.+)"', files["flaxlap/__init__.py"].decode(), re.MULTILINE)
    stem, tag = f"{project['name']}-{version}", f"py3-none-{args.platform}"
    licenses = dict(read_all([f"{name}={root / name}" for name in project["license-files"]] + args.licenses))
    readme = (root / project["readme"]).read_text("utf-8")
    info = {f"licenses/{name}": text for name, text in licenses.items()}
    info["METADATA"] = metadata(project, version, list(licenses), readme).encode()
    info["WHEEL"] = f"Wheel-Version: 1.0\nGenerator: flaxlap\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()

    files |= {f"{stem}.dist-info/{name}": data for name, data in sorted(info.items())}
    record = f"{stem}.dist-info/RECORD"
    files[record] = ("".join(record_line(*file) for file in files.items()) + f"{record},,\n").encode()
    with zipfile.ZipFile(args.out / f"{stem}-{tag}.whl", "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
