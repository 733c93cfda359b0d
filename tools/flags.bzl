"""Compiler flags for the kernels. setup.py runs this file as Python, so that pip and Bazel agree."""

LANGUAGE = ["-std=c++17", "-O3", "-DNDEBUG"]

# No -march: the kernels choose their instruction set at run time.
HOST = ["-ffp-contract=fast", "-fvisibility=hidden", "-fPIC", "-pthread"]
