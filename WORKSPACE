workspace(name = "flaxlap")

load("//tools:repositories.bzl", "conda_cuda", "conda_gcc", "conda_python", "python_environment", "unpacked_wheels")
load("//tools:stubs.bzl", "stub_default_repositories")

stub_default_repositories()

conda_gcc(
    name = "gcc",
    lock = "//third_party/conda:gcc.lock",
)

conda_python(
    name = "python_3_11",
    lock = "//third_party/conda:python_3_11.lock",
)

conda_python(
    name = "python_3_12",
    lock = "//third_party/conda:python_3_12.lock",
)

python_environment(
    name = "jax_0_8",
    lock = "//third_party/pypi:jax_0_8.lock",
    python = "@python_3_11//:env/pins",
)

python_environment(
    name = "jax_0_11",
    lock = "//third_party/pypi:jax_0_11.lock",
)

python_environment(
    name = "jax_0_12",
    lock = "//third_party/pypi:jax_0_12.lock",
)

python_environment(
    name = "jax_next",
    lock = "//third_party/pypi:jax_next.lock",
)

python_environment(
    name = "runtime",
    lock = "//third_party/pypi:runtime.lock",
)

conda_cuda(
    name = "cuda",
    lock = "//third_party/conda:cuda.lock",
)

unpacked_wheels(
    name = "cuda_license",
    include = ["*.dist-info/**"],
    lock = "//third_party/cuda:cuda_license.lock",
)

unpacked_wheels(
    name = "gpu_compiler",
    lock = "//third_party/pypi:gpu_compiler.lock",
)

unpacked_wheels(
    name = "kfac_jax",
    lock = "//third_party/kfac_jax:kfac_jax.lock",
)

unpacked_wheels(
    name = "xla",
    include = [
        "jaxlib/include/xla/ffi/**",
        "jaxlib-*.dist-info/METADATA",
    ],
    lock = "//third_party/xla:xla.lock",
)
