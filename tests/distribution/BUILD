load("//tools:python.bzl", "pytest_test")
load("//tools:sources.bzl", "sources")

sources()

HELPERS = glob(
    ["*.py"],
    exclude = ["*_test.py"],
)

RUNTIME = {"FLAXLAP_RUNTIME_PINS": "$root/$(rootpath @runtime)"}

pytest_test(
    name = "wheel_test",
    src = "wheel_test.py",
    data = HELPERS + [
        "//:README.md",
        "//:wheel",
        "@runtime",
    ],
    exports = RUNTIME | {"FLAXLAP_WHEEL_FOLDER": "$root/$(rootpath //:wheel)"},
)

pytest_test(
    name = "pip_install_test",
    src = "pip_install_test.py",
    data = HELPERS + [
        "//:pip_sources",
        "//flaxlap/_src/kernels:cpu",
        "@gcc",
        "@kfac_jax",
        "@runtime",
        "@xla",
    ],
    exports = RUNTIME | {
        "FLAXLAP_CPU_LIBRARY": "$root/$(rootpath //flaxlap/_src/kernels:cpu)",
        "FLAXLAP_CXX": "$root/../gcc/env/bin/x86_64-conda-linux-gnu-g++",
        "FLAXLAP_KFAC_JAX_SITE": "$root/../kfac_jax/site",
        "FLAXLAP_XLA_SITE": "$root/../xla/site",
    },
)

pytest_test(
    name = "tools_test",
    src = "tools_test.py",
    data = HELPERS + [
        "//third_party:sources",
        "//tools:sources",
    ],
)
