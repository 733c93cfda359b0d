load("//tools:python.bzl", "py_library", "pytest_tests")
load("//tools:sources.bzl", "sources")

sources()

py_library(
    name = "helpers",
    data = glob(
        ["**/*.py"],
        exclude = ["**/*_test.py"],
    ) + ["//benchmarks:workloads_files"],
    visibility = [":__subpackages__"],
    deps = ["//flaxlap:python"],
)

ALSO_ON = {
    "jax_0_8": [
        "control_flow_test.py",
        "hard_cases_test.py",
        "interceptor_test.py",
        "primitive_list_test.py",
        "primitives_test.py",
        "sharding_test.py",
        "softmax_test.py",
    ],
    # What works on both its neighbours seldom fails here.
    "jax_0_11": [
        "interceptor_test.py",
        "primitive_list_test.py",
    ],
    # These use no NNX.
    "jax_next": [
        "hard_cases_test.py",
        "primitive_list_test.py",
    ],
}

# These do not run again when only K-FAC, an example, a benchmark or the manual changes.
LIBRARY_ONLY = [
    "control_flow_test.py",
    "fusion_test.py",
    "hard_cases_test.py",
    "linalg_test.py",
    "operators_test.py",
    "primitives_test.py",
    "softmax_test.py",
]

pytest_tests(
    srcs = glob(LIBRARY_ONLY),
    also_on = ALSO_ON,
    deps = ["//flaxlap:without_kfac"],
)

pytest_tests(
    srcs = glob(
        ["**/*_test.py"],
        exclude = LIBRARY_ONLY,
    ),
    data = ["//:manual"] + glob(["*.zip"]),
    also_on = ALSO_ON,
    deps = [
        "//benchmarks",
        "//examples",
        "//flaxlap",
    ],
)
