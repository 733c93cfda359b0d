load("//tools:python.bzl", "py_library", "py_programs")
load("//tools:sources.bzl", "sources")

sources()

py_library(
    name = "benchmarks",
    srcs = glob(["**/*.py"]),
    visibility = ["//visibility:public"],
    deps = ["//flaxlap"],
)

py_programs(
    srcs = glob(
        ["*.py"],
        exclude = [
            "_*",
            "gpu*",  # These measure an installed wheel, with JAX's CUDA plugin.
            "measure.py",
            "spellings.py",
            "*workloads.py",
        ],
    ),
    deps = [":benchmarks"],
)

# The models alone, for tests that need nothing else from here.
filegroup(
    name = "workloads_files",
    srcs = [
        "__init__.py",
        "workloads.py",
    ],
    visibility = ["//tests:__pkg__"],
)

filegroup(
    name = "roofline_files",
    srcs = [
        "gpu_roofline.py",
        "training_workloads.py",
    ],
    visibility = ["//tests:__pkg__"],
)
