load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "sources")

sources()

py_library(
    name = "rules",
    srcs = glob(["**/*.py"]),
    visibility = ["//flaxlap:__subpackages__"],
    deps = ["//flaxlap/kernels"],
)
