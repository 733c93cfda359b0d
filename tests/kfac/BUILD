load("//tools:python.bzl", "pytest_tests")
load("//tools:sources.bzl", "sources")

sources()

pytest_tests(
    srcs = glob(["**/*_test.py"]),
    data = glob(
        ["**/*.py"],
        exclude = ["**/*_test.py"],
    ) + ["//third_party/kfac_jax:sources"],
    on_older_jax = ["step_test.py"],
    deps = ["//benchmarks"],
)
