"""Fails if a file imports a part of flaxlap that is not among its Bazel target's dependencies."""

import argparse
import ast
import pathlib
import sys
from collections.abc import Iterator

PACKAGE = "flaxlap"


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports(path: str, text: str) -> Iterator[tuple[int, list[str]]]:
    """For each imported name, its line and the modules that it may come from."""
    for node in ast.walk(ast.parse(text, path)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, [alias.name]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = path.split("/")[: -node.level] if node.level else []
            base = ".".join([*parents, *filter(None, [node.module])])
            yield from ((node.lineno, [f"{base}.{alias.name}", base]) for alias in node.names)


def is_within(module: str, packages: list[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def violations(path: str, text: str, declared: set[str], unchecked: list[str]) -> list[str]:
    return [
        f"{path}:{line}: imports {modules[0]}, which the deps of this file's target do not provide. "
        "Imports point one way: see the order in flaxlap/BUILD."
        for line, modules in imports(path, text)
        if is_within(modules[0], [PACKAGE])
        and not is_within(modules[0], unchecked)
        and declared.isdisjoint(modules)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stamp", type=pathlib.Path, required=True)
    for option in ["--sources", "--declared", "--unchecked"]:
        parser.add_argument(option, nargs="*", default=[])
    args = parser.parse_args()
    declared = set(map(module_name, args.declared))
    found = [
        message
        for path in args.sources
        for message in violations(path, pathlib.Path(path).read_text("utf-8"), declared, args.unchecked)
    ]
    if found:
        sys.exit("\n".join(found))
    args.stamp.touch()


if __name__ == "__main__":
    main()
