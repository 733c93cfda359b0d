load("//tools:native.bzl", "native_binary", "sanitized_binary")
load("//tools:python.bzl", "py_library")
load("//tools:sources.bzl", "sources")

package(default_visibility = [
    "//flaxlap:__subpackages__",
    "//tests:__subpackages__",
])

sources()

py_library(
    name = "kernels",
    srcs = glob(["**/*.py"]),
)

CPU_SRCS = glob(
    ["**/*.cc"],
    exclude = ["**/cuda/**"],
)

CPU_HDRS = glob(
    ["**/*.h"],
    exclude = ["**/cuda/**"],
)

native_binary(
    name = "cpu",
    out = "libflaxlap_cpu.so",
    srcs = CPU_SRCS,
    hdrs = CPU_HDRS,
)

sanitized_binary(
    name = "cpu_asan",
    out = "libflaxlap_cpu_asan.so",
    srcs = CPU_SRCS,
    hdrs = CPU_HDRS,
    # Any machine can then test the widest vectors, and ASan sees their partial loads and stores.
    copts = [
        "-DFLAXLAP_EMULATE_AVX512",
        "-Wno-psabi",
    ],
    sanitizers = "address,undefined",
)

filegroup(
    name = "cuda_srcs",
    srcs = glob(["**/*.cu"]),
)

filegroup(
    name = "cuda_hdrs",
    srcs = glob(
        [
            "**/*.cuh",
            "**/*.h",
        ],
        exclude = [
            "**/*.inc.h",
            "runtime/cpu/**",
        ],
    ),
)

native_binary(
    name = "cuda",
    out = "libflaxlap_cuda.so",
    srcs = [":cuda_srcs"],
    hdrs = [":cuda_hdrs"],
    cuda = "//third_party/cuda",
)
