load("//tools:python.bzl", "py_library", "py_programs")
load("//tools:sources.bzl", "sources")

sources()

py_library(
    name = "examples",
    srcs = glob(["**/*.py"]),
    visibility = ["//visibility:public"],
    deps = [
        "//benchmarks",
        "//flaxlap",
    ],
)

py_programs(
    srcs = glob(
        ["*.py"],
        exclude = ["_*"],
    ),
    deps = [":examples"],
)
