load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "sources")

sources()

# Imports point one way, and a file that imports what its target's deps do not reach fails the build:
#
#   :compat < core < kernels < rules < :jets < layers < :transform < operators, kfac

py_library(
    name = "compat",
    srcs = ["_compat.py"],
    visibility = [":__subpackages__"],
)

py_library(
    name = "jets",
    srcs = ["jets.py"],
    visibility = [":__subpackages__"],
    deps = ["//flaxlap/rules"],
)

py_library(
    name = "transform",
    srcs = glob(
        ["*.py"],
        exclude = [
            "__init__.py",
            "_compat.py",
            "jets.py",
        ],
    ),
    visibility = [":__subpackages__"],
    deps = ["//flaxlap/layers"],
)

# All that `import flaxlap` loads.
py_library(
    name = "python",
    srcs = ["__init__.py"],
    data = ["py.typed"],
    unchecked_imports = ["flaxlap.kfac"],
    visibility = ["//visibility:public"],
    deps = [
        ":transform",
        "//flaxlap/operators",
    ],
)

py_library(
    name = "without_kfac",
    data = ["//flaxlap/kernels:cpu"],
    visibility = ["//visibility:public"],
    deps = [":python"],
)

# What pip installs.
py_library(
    name = "flaxlap",
    visibility = ["//visibility:public"],
    deps = [
        ":without_kfac",
        "//flaxlap/kfac",
    ],
)

# What the wheel holds.
py_library(
    name = "with_cuda",
    data = ["//flaxlap/kernels:cuda"],
    visibility = ["//:__pkg__"],
    deps = [":flaxlap"],
)
