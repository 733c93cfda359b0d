load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "BUILT_IN_PLACE", "sources")

sources()

# `import flaxlap` loads none of these, so most tests do not run again when they change.
ON_DEMAND = [
    "compat/**/*.py",
    "kfac/**/*.py",
    "_src/optimizers/**/*.py",
]

# All that `import flaxlap` may load.
py_library(
    name = "python",
    srcs = glob(
        ["**/*.py"],
        exclude = ON_DEMAND,
    ),
    data = ["py.typed"],
    visibility = ["//visibility:public"],
    deps = ["//flaxlap/_src/kernels"],
)

# The transforms and their CPU kernels.
py_library(
    name = "core",
    data = ["//flaxlap/_src/kernels:cpu"],
    visibility = ["//visibility:public"],
    deps = [":python"],
)

# What pip installs.
py_library(
    name = "flaxlap",
    srcs = glob(
        ON_DEMAND,
        exclude = BUILT_IN_PLACE,
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":core",
        "//third_party/kfac_jax",
    ],
)

# What the wheel holds.
py_library(
    name = "with_cuda",
    data = ["//flaxlap/_src/kernels:cuda"],
    visibility = ["//:__pkg__"],
    deps = [":flaxlap"],
)
