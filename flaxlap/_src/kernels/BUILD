load("//tools:flags.bzl", "LANGUAGE")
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

# Outside `//...`, since it needs the machine's own hipcc.
genrule(
    name = "rocm",
    srcs = [
        ":cuda_hdrs",
        ":cuda_srcs",
        "//third_party/xla",
        "//tools:exports.lds",
    ],
    outs = ["libflaxlap_rocm.so"],
    cmd = " ".join([
        "HIP_PLATFORM=amd hipcc",
        " ".join(LANGUAGE),
        "-fPIC -fvisibility=hidden -shared -Wl,--version-script=$(location //tools:exports.lds)",
        "$$(printf ' --offload-arch=%s' $${FLAXLAP_AMD_TARGETS:-gfx90a gfx1030})",
        "-I. -isystem external/xla/site/jaxlib/include -x hip $(locations :cuda_srcs) -o $@",
    ]),
    tags = ["manual"],
)
