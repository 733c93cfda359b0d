"""Repository rules that install the locks in third_party/. Every download is checked against its hash.

A Python installation is tens of thousands of files, and is a function of its locks alone. So targets depend
on its one file `env/pins`, which holds those locks, and find the rest beside it.
"""

_PUBLIC = 'package(default_visibility = ["//visibility:public"])\n'
_TOOLS_PYTHON = Label("@python_3_12//:env/pins")

def _run(ctx, *arguments):
    result = ctx.execute(arguments, timeout = 3600)
    if result.return_code:
        fail("Installing %s failed with status %d:\n%s%s" % (ctx.attr.lock, result.return_code, result.stdout, result.stderr))

def _conda_install(ctx):
    ctx.watch(ctx.attr.lock)
    _run(ctx, "python3", Label("//tools:conda.py"), ctx.attr.lock, "env")

def _uv(ctx, *arguments):
    _run(ctx, ctx.path(_TOOLS_PYTHON).dirname.get_child("bin/uv"), "--no-config", *arguments)

def _pip_install(ctx, *options):
    ctx.watch(ctx.attr.lock)
    _uv(ctx, "pip", "install", "--require-hashes", "--no-deps", "--only-binary=:all:", "-r", ctx.attr.lock, *options)

def _export_files(ctx, patterns):
    files = "glob(%s, exclude = ['**/* *'])" % patterns  # Labels cannot hold spaces.
    ctx.file("BUILD", _PUBLIC + """
FILES = %s
exports_files(FILES)
filegroup(name = "%s", srcs = FILES)
""" % (files, ctx.name))

def _export_python(ctx, pins):
    ctx.file("env/pins", pins, executable = False)
    ctx.file("BUILD", _PUBLIC + """
exports_files(["env/bin/python3", "env/pins"])
alias(name = "%s", actual = "env/pins")
""" % ctx.name)

def _conda_python(ctx):
    _conda_install(ctx)
    _export_python(ctx, ctx.read(ctx.attr.lock))

conda_python = repository_rule(_conda_python, attrs = {"lock": attr.label()}, doc = "A Python interpreter.")

def _conda_gcc(ctx):
    _conda_install(ctx)

    # conda's gcc adds its own absolute path as an RPATH to all that it links, which a wheel must not hold.
    [version] = ctx.path("env/lib/gcc/x86_64-conda-linux-gnu").readdir(watch = "no")
    specs = version.get_child("specs")
    text = ctx.read(specs, watch = "no")
    rpath = "%%{!static:-rpath %s/lib}" % ctx.path("env")
    if rpath not in text:
        fail("Expected %s in %s" % (rpath, specs))
    ctx.delete(specs)  # It may be a hard link into the package cache.
    ctx.file(specs, text.replace(rpath, ""), executable = False)
    _export_files(ctx, ["env/%s/**" % folder for folder in ["bin", "lib", "libexec", "share/licenses", "x86_64-conda-linux-gnu"]])

conda_gcc = repository_rule(_conda_gcc, attrs = {"lock": attr.label()}, doc = "The C++ compiler and its sysroot.")

def _conda_cuda(ctx):
    _conda_install(ctx)
    _export_files(ctx, ["env/%s/**" % folder for folder in ["bin", "nvvm", "targets"]])

conda_cuda = repository_rule(_conda_cuda, attrs = {"lock": attr.label()}, doc = "nvcc and the static CUDA runtime.")

def _python_environment(ctx):
    pins = ctx.read(ctx.attr.python) + ctx.read(ctx.attr.lock)
    _uv(ctx, "venv", "--no-project", "--python", ctx.path(ctx.attr.python).dirname.get_child("bin/python3"), "env")
    _pip_install(ctx, "--python=env/bin/python3")

    # Tests cannot write bytecode here. Importing compiles what they use, which is a small part of the whole.
    _run(ctx, "env/bin/python3", "-I", Label("//tools:precompile.py"))
    _export_python(ctx, pins)

python_environment = repository_rule(
    _python_environment,
    attrs = {"lock": attr.label(), "python": attr.label(default = _TOOLS_PYTHON)},
    doc = "A virtual environment.",
)

def _unpacked_wheels(ctx):
    _pip_install(ctx, "--target=site", "--python", ctx.path(_TOOLS_PYTHON).dirname.get_child("bin/python3"))
    _export_files(ctx, ["site/" + pattern for pattern in ctx.attr.include])

unpacked_wheels = repository_rule(
    _unpacked_wheels,
    attrs = {"include": attr.string_list(default = ["**"]), "lock": attr.label()},
    doc = "The files of some wheels, under `site/`.",
)
