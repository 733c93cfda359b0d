load("//tools:native.bzl", "sanitized_binary")
load("//tools:python.bzl", "pytest_test", "pytest_tests")
load("//tools:sources.bzl", "sources")

sources()

HELPERS = ["//tests/kernels:helpers"] + glob(
    ["**/*.py"],
    exclude = ["**/*_test.py"],
)

pytest_tests(
    srcs = glob(
        ["**/*_test.py"],
        exclude = ["emulation_test.py"],
    ),
    data = HELPERS + ["//flaxlap/_src/kernels:cuda"],
    deps = ["//flaxlap:core"],
)

# The CUDA sources, compiled for the host against stand-ins for the toolkit's headers.
SANITIZERS = {
    "asan": "address,alignment",
    "tsan": "thread",
}

[
    sanitized_binary(
        name = "emulator_" + name,
        srcs = glob(["emulation/*.cc"]),
        hdrs = glob(["emulation/*.h"]) + [
            "//flaxlap/_src/kernels:cuda_hdrs",
            "//flaxlap/_src/kernels:cuda_srcs",
        ],
        out = "bin/emulator_" + name,
        copts = [
            "-fno-strict-aliasing",
            "-I%s/emulation" % package_name(),
        ],
        linkopts = ["-static-lib" + library for library in ("asan", "tsan", "ubsan", "stdc++", "gcc")],
        sanitizers = sanitizers,
    )
    for name, sanitizers in SANITIZERS.items()
]

pytest_test(
    name = "emulation_test",
    src = "emulation_test.py",
    data = HELPERS + [":emulator_" + name for name in SANITIZERS],
    exports = {"FLAXLAP_EMULATOR_" + name.upper(): "$root/$(rootpath :emulator_%s)" % name for name in SANITIZERS},
    deps = ["//flaxlap:core"],
)
