load("//tools:python.bzl", "pytest_tests")
load("//tools:sources.bzl", "sources")

sources()

pytest_tests(
    srcs = glob(["**/*_test.py"]),
    also_on = {
        "jax_0_8": ["step_test.py"],
        "jax_0_11": ["step_test.py"],
        "jax_next": ["patches_test.py"],
    },
    data = glob(
        ["**/*.py"],
        exclude = ["**/*_test.py"],
    ) + [
        "stored_runs.zip",
        "//third_party/kfac_jax:sources",
    ],
    deps = ["//benchmarks"],
)
