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
        "one_pass_test.py",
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

# These do not run again when only an optimizer, a stand-in, an example, a benchmark or the manual changes.
CORE_ONLY = [
    "accuracy_test.py",
    "chunked_mean_test.py",
    "chunking_test.py",
    "control_flow_test.py",
    "custom_rules_test.py",
    "derivatives_test.py",
    "explain_test.py",
    "fusion_test.py",
    "interceptor_test.py",
    "layers_test.py",
    "linalg_test.py",
    "low_rank_test.py",
    "neighbours_test.py",
    "one_pass_random_test.py",
    "one_pass_test.py",
    "operator_algebra_test.py",
    "operators_test.py",
    "pfaffian_test.py",
    "primitive_list_test.py",
    "primitives_test.py",
    "property_test.py",
    "recognise_test.py",
    "softmax_test.py",
    "stacking_test.py",
    "state_test.py",
    "tracing_cost_test.py",
    "units_test.py",
    "wave_function_test.py",
    "weights_test.py",
]

pytest_tests(
    srcs = glob(CORE_ONLY),
    also_on = ALSO_ON,
    deps = ["//flaxlap:core"],
)

pytest_tests(
    srcs = ["hard_cases_test.py"],
    also_on = ALSO_ON,
    data = ["hard_cases.npz"],
    deps = ["//flaxlap:core"],
)

# Only this one sees JAX's CUDA plugin, which would look for a driver in every other test.
pytest_tests(
    srcs = ["gpu_compiler_test.py"],
    data = [
        "//benchmarks:roofline_files",
        "@gpu_compiler",
    ],
    exports = {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": "$root:$root/../gpu_compiler/site",
    },
)

# Only this one runs again when the manual changes.
pytest_tests(
    srcs = ["docs_test.py"],
    data = ["//:manual"],
    deps = ["//examples"],
)

pytest_tests(
    srcs = glob(
        ["**/*_test.py"],
        exclude = CORE_ONLY + [
            "docs_test.py",
            "gpu_compiler_test.py",
            "hard_cases_test.py",
        ],
    ),
    also_on = ALSO_ON,
    data = glob(["*.zip"]),
    deps = [
        "//benchmarks",
        "//examples",
        "//flaxlap",
    ],
)
