load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "sources")

sources()

py_library(
    name = "operators",
    srcs = glob(["*.py"]),
    visibility = ["//flaxlap:__pkg__"],
    deps = ["//flaxlap:transform"],
)
