load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "BUILT_IN_PLACE", "sources")

sources()

KFAC = [
    "kfac/**/*.py",
    "_src/optimizers/kfac/**/*.py",
]

# All that `import flaxlap` may load.
py_library(
    name = "python",
    srcs = glob(
        ["**/*.py"],
        exclude = KFAC,
    ),
    data = ["py.typed"],
    visibility = ["//visibility:public"],
    deps = ["//flaxlap/_src/kernels"],
)

py_library(
    name = "without_kfac",
    data = ["//flaxlap/_src/kernels:cpu"],
    visibility = ["//visibility:public"],
    deps = [":python"],
)

# What pip installs.
py_library(
    name = "flaxlap",
    srcs = glob(
        KFAC,
        exclude = BUILT_IN_PLACE,
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":without_kfac",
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
