"""Rules for Python libraries, programs and tests."""

NEWEST = "jax_0_12"

PythonInfo = provider(fields = {"sources": "The .py files of a library and of all that it depends on."})

TOOL_ATTRS = {
    "_python": attr.label(default = "@python_3_12//:env/bin/python3", allow_single_file = True),
    "_python_pins": attr.label(default = "@python_3_12", allow_single_file = True),
}

def run_tool(ctx, script, arguments, inputs, **options):
    """Adds an action that runs a script which needs only the standard library. The rule needs TOOL_ATTRS."""
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = ["-I", "-B", script.path] + arguments,
        inputs = [script, ctx.file._python_pins] + inputs,
        **options
    )

def _runfiles(ctx, files, targets):
    runfiles = ctx.runfiles(files)
    return runfiles.merge_all([target[DefaultInfo].default_runfiles for target in targets])

def _py_library(ctx):
    sources = depset(ctx.files.srcs, transitive = [dep[PythonInfo].sources for dep in ctx.attr.deps])
    return [
        DefaultInfo(runfiles = _runfiles(ctx, ctx.files.srcs + ctx.files.data, ctx.attr.deps)),
        PythonInfo(sources = sources),
    ]

py_library = rule(
    _py_library,
    attrs = {
        "data": attr.label_list(allow_files = True),
        "deps": attr.label_list(providers = [PythonInfo]),
        "srcs": attr.label_list(allow_files = [".py"]),
    },
    doc = "Python files.",
)

_LAUNCHER = """#!/bin/bash
set -eu
root="${{TEST_SRCDIR:-$(cd "$0.runfiles" && pwd)}}/{workspace}"
bin="$(dirname "$(readlink -f "$root/{pins}")")/bin"
export PATH="$bin:$PATH" PYTHONPATH="$root" PYTHONDONTWRITEBYTECODE=1
{setup}
exec {command} "$@"
"""

_TEST_SETUP = """\
export HOME="$TEST_TMPDIR" TMPDIR="$TEST_TMPDIR" HYPOTHESIS_STORAGE_DIRECTORY="$TEST_TMPDIR/hypothesis"
export OPENBLAS_NUM_THREADS=1  # Its idle threads would spin on the cores that other tests need.
"""

def _launcher(ctx, setup):
    targets = ctx.attr.data + ctx.attr.deps
    exports = ['export %s="%s"' % (name, ctx.expand_location(value, targets)) for name, value in ctx.attr.exports.items()]
    script = ctx.actions.declare_file(ctx.label.name)
    text = _LAUNCHER.format(
        command = ctx.expand_location(ctx.attr.command, targets),
        pins = ctx.file.environment.short_path,
        setup = setup + "\n".join(exports),
        workspace = ctx.workspace_name,
    )
    ctx.actions.write(script, text, is_executable = True)
    placed = {path: target.files.to_list()[0] for target, path in ctx.attr.placed.items()}
    runfiles = _runfiles(ctx, ctx.files.data + [ctx.file.environment], targets)
    return DefaultInfo(executable = script, runfiles = runfiles.merge(ctx.runfiles(symlinks = placed)))

_LAUNCHER_ATTRS = {
    "command": attr.string(doc = "A shell command. The environment is on the PATH, and $root holds the files."),
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(providers = [PythonInfo]),
    "environment": attr.label(default = "@" + NEWEST, allow_single_file = True),
    "exports": attr.string_dict(doc = "Environment variables, as shell text."),
    "placed": attr.label_keyed_string_dict(doc = "Files to put at another path than their own."),
}

def _command_binary(ctx):
    return _launcher(ctx, 'cd "${BUILD_WORKING_DIRECTORY:-.}"\n')

def _command_test(ctx):
    return _launcher(ctx, _TEST_SETUP)

command_binary = rule(_command_binary, attrs = _LAUNCHER_ATTRS, executable = True)
command_test = rule(_command_test, attrs = _LAUNCHER_ATTRS, test = True)

def py_programs(srcs, deps):
    """One `bazel run` target for each script, which runs in the caller's directory."""
    for src in srcs:
        command_binary(
            name = src.removesuffix(".py"),
            command = 'python3 "$root/$(rootpath %s)"' % src,
            data = [src],
            deps = deps,
        )

def pytest_test(name, src, data = [], deps = [], timeout = "long", **options):
    """Runs one file with pytest."""
    command_test(
        name = name,
        command = 'python3 -m pytest -p no:cacheprovider --junitxml="$XML_OUTPUT_FILE" $(rootpath %s)' % src,
        data = [src, "//:pyproject.toml"] + data,
        deps = ["//tests:helpers"] + deps,
        timeout = timeout,
        **options
    )

def pytest_tests(srcs, also_on = {}, **options):
    """One test for each file on the newest JAX, and one in each environment of `also_on` that lists the file."""
    for src in srcs:
        name = src.removesuffix(".py")
        pytest_test(name, src, **options)
        for environment, files in also_on.items():
            if src in files:
                pytest_test(name + "_" + environment, src, environment = "@" + environment, tags = [environment], **options)
