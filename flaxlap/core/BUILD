load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "sources")

sources()

py_library(
    name = "core",
    srcs = glob(["**/*.py"]),
    visibility = ["//flaxlap:__subpackages__"],
    deps = ["//flaxlap:compat"],
)
