load("//tools:packaging.bzl", "wheel")
load("//tools:python.bzl", "command_test")

package(default_visibility = ["//tests:__subpackages__"])

exports_files([
    "README.md",
    "pyproject.toml",
])

filegroup(
    name = "manual",
    srcs = ["README.md"] + glob(["docs/**"]),
)

# What `pip install .` reads.
filegroup(
    name = "pip_sources",
    srcs = [
        "LICENSE",
        "MANIFEST.in",
        "README.md",
        "pyproject.toml",
        "setup.py",
        "//flaxlap:sources",
        "//third_party/kfac_jax:sources",
        "//third_party/xla:sources",
        "//tools:flags.bzl",
    ],
)

filegroup(
    name = "sources",
    srcs = [
        ".clang-format",
        "pyproject.toml",
        "setup.py",
        "//benchmarks:sources",
        "//examples:sources",
        "//flaxlap:sources",
        "//tests:sources",
        "//third_party:sources",
        "//tools:sources",
    ],
)

wheel(
    name = "wheel",
    data = [
        "LICENSE",
        "README.md",
    ],
    # kfac-jax and XLA's headers are under the project's own licence.
    embedded = [
        "GPL-3.0-or-later WITH GCC-exception-3.1",
        "LicenseRef-NVIDIA-End-User-License-Agreement",
    ],
    library = "//flaxlap:with_cuda",
    licenses = {
        "//third_party/cuda:license": "LICENSE.cuda-runtime",
        "@gcc//:env/share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION": "LICENSE.gcc-runtime",
    },
    platform = "manylinux_2_17_x86_64",
    pyproject = "pyproject.toml",
)

# Files are symbolic links in a test, and ruff does not follow those when it walks a folder.
PYTHON_FILES = "tools/bazel `find . -name '*.py'`"

command_test(
    name = "ruff_check",
    command = "ruff check --no-cache " + PYTHON_FILES,
    data = [":sources"],
)

command_test(
    name = "ruff_format",
    command = "ruff format --no-cache --diff " + PYTHON_FILES,
    data = [":sources"],
)

command_test(
    name = "clang_format",
    command = "clang-format --dry-run --Werror `find . -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh'`",
    data = [":sources"],
)

command_test(
    name = "import_layers",
    command = "lint-imports --no-cache",
    data = [
        "pyproject.toml",
        "//flaxlap:sources",
    ],
)

command_test(
    name = "mypy",
    timeout = "long",
    command = "env -u PYTHONPATH mypy --cache-dir=/dev/null",
    data = [
        "pyproject.toml",
        "//flaxlap:sources",
    ],
)
