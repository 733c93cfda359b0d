load("//tools:native.bzl", "ASAN_EXPORTS", "ASAN_RUNTIME")
load("//tools:python.bzl", "pytest_test", "pytest_tests")
load("//tools:sources.bzl", "sources")

sources()

filegroup(
    name = "helpers",
    srcs = glob(
        ["**/*.py"],
        exclude = ["**/*_test.py"],
    ),
    visibility = [":__subpackages__"],
)

pytest_tests(
    srcs = glob(["**/*_test.py"]),
    data = [":helpers"],
    deps = ["//flaxlap:core"],
)

pytest_test(
    name = "cpu_test_asan",
    src = "cpu_test.py",
    data = [":helpers"] + ASAN_RUNTIME,
    exports = ASAN_EXPORTS,
    placed = {"//flaxlap/_src/kernels:cpu_asan": "flaxlap/_src/kernels/libflaxlap_cpu.so"},
)
