load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "BUILT_IN_PLACE", "sources")

sources()

py_library(
    name = "kfac",
    srcs = glob(
        ["**/*.py"],
        exclude = BUILT_IN_PLACE,
    ),
    unchecked_imports = ["flaxlap.kfac._kfac_jax"],
    visibility = ["//flaxlap:__pkg__"],
    deps = [
        "//flaxlap:transform",
        "//third_party/kfac_jax",
    ],
)
