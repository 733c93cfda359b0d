"""Builds shared libraries and programs from C++ and CUDA, with the pinned compilers only."""

load(":flags.bzl", "HOST", "LANGUAGE")

_CXX = "external/gcc/env/bin/x86_64-conda-linux-gnu-g++"
_CUDA = "external/cuda/env"
_INCLUDES = ["-I.", "-isystem", "external/xla/site/jaxlib/include"]

_NVCC = [
    # Turing to Blackwell. Each also serves the later devices of its major version.
    "-gencode=arch=compute_75,code=sm_75",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    "-gencode=arch=compute_100,code=[sm_100,sm_120]",
    "-Xptxas=--warn-on-spills,--warning-as-error",
]

def _nvcc_arguments(src):
    # Without these, the object holds random names, a process id and a hash of the source's real path.
    # They are internal options: run tools/check_reproducible.py after changing nvcc.
    path = "--orig_src_path_name=" + src.short_path
    reproducible = ["--frandom-seed=" + src.short_path, "--objdir-as-tempdir", "-Xcudafe", path, "-Xcicc", path]
    return ["-ccbin", _CXX, "-Xcompiler", ",".join(HOST)] + _NVCC + reproducible

def _compile(ctx, src, toolchain):
    obj = ctx.actions.declare_file("_objs/%s/%s.o" % (ctx.label.name, src.short_path))
    if src.extension == "cu":
        compiler, arguments = _CUDA + "/bin/nvcc", _nvcc_arguments(src)
    else:
        compiler, arguments = _CXX, HOST + ["-frandom-seed=" + src.short_path]
    ctx.actions.run(
        executable = compiler,
        arguments = LANGUAGE + _INCLUDES + arguments + ctx.attr.copts + ["-c", src.path, "-o", obj.path],
        inputs = depset([src] + ctx.files.hdrs + ctx.files._xla, transitive = [toolchain]),
        outputs = [obj],
        env = {"PATH": "/usr/bin:/bin"},  # nvcc runs its stages through a shell.
        mnemonic = "Compile",
        progress_message = "Compiling %s for %s" % (src.short_path, ctx.label.name),
    )
    return obj

def _native_binary(ctx):
    toolchain = depset(ctx.files._gcc + ctx.files.cuda)
    objects = [_compile(ctx, src, toolchain) for src in ctx.files.srcs]
    binary = ctx.actions.declare_file(ctx.attr.out)
    options = ["-pthread", "-Wl,--gc-sections"]
    if binary.extension == "so":
        options += ["-shared", "-Wl,-z,defs", "-Wl,--version-script=" + ctx.file._exports.path]
    if ctx.attr.cuda:
        options += ["-L%s/targets/x86_64-linux/lib" % _CUDA, "-l:libcudart_static.a", "-ldl", "-lrt"]
    ctx.actions.run(
        executable = _CXX,
        arguments = ["-o", binary.path] + [obj.path for obj in objects] + options + ctx.attr.linkopts,
        inputs = depset(objects + [ctx.file._exports], transitive = [toolchain]),
        outputs = [binary],
        mnemonic = "Link",
    )
    return DefaultInfo(files = depset([binary]))

native_binary = rule(
    _native_binary,
    attrs = {
        "copts": attr.string_list(),
        "cuda": attr.label(doc = "The CUDA toolkit, for .cu files."),
        "hdrs": attr.label_list(allow_files = True),
        "linkopts": attr.string_list(default = ["-static-libstdc++", "-static-libgcc", "-s"]),
        "out": attr.string(),
        "srcs": attr.label_list(allow_files = [".cc", ".cu"]),
        "_exports": attr.label(default = "//tools:exports.lds", allow_single_file = True),
        "_gcc": attr.label(default = "@gcc"),
        "_xla": attr.label(default = "//third_party/xla"),
    },
    doc = "A program or, if `out` ends in .so, a library that exports the symbols that start with `flaxlap_`.",
)

def sanitized_binary(name, sanitizers, copts = [], linkopts = [], **options):
    """A native_binary under sanitizers, which stops the process at the first finding."""
    flags = ["-fsanitize=" + sanitizers, "-fno-sanitize-recover=all"]
    native_binary(
        name = name,
        copts = flags + ["-O1", "-g1", "-UNDEBUG", "-fno-omit-frame-pointer"] + copts,
        linkopts = flags + linkopts,
        testonly = True,
        **options
    )

# For a test that loads a sanitized library into Python. The runtime must be first in the process, and finds
# the C++ exception functions only if they are loaded with it. Python and XLA do not free all at exit.
ASAN_RUNTIME = ["@gcc//:env/lib/lib%s.so" % name for name in ["asan", "ubsan", "stdc++"]]
ASAN_EXPORTS = {
    "ASAN_OPTIONS": "detect_leaks=0",
    "LD_PRELOAD": " ".join(["$root/$(rootpath %s)" % label for label in ASAN_RUNTIME]),
    "PYTEST_ADDOPTS": "--capture=sys",  # Otherwise the report dies with the process.
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
