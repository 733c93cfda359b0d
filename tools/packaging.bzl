"""Rules for the vendored kfac-jax and for the wheel."""

load(":python.bzl", "PythonInfo", "TOOL_ATTRS", "run_tool")

def _vendored_package(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    site = ctx.attr.release.label.workspace_root + "/site"
    inputs = ctx.files.release + ctx.files.data
    run_tool(ctx, ctx.file.script, [site, folder.path], inputs, outputs = [folder], mnemonic = "Vendor")
    return [
        DefaultInfo(files = depset([folder]), runfiles = ctx.runfiles(symlinks = {ctx.attr.path: folder})),
        PythonInfo(sources = depset()),
    ]

vendored_package = rule(
    _vendored_package,
    attrs = TOOL_ATTRS | {
        "data": attr.label_list(allow_files = True),
        "path": attr.string(doc = "Where programs and the wheel have the package."),
        "release": attr.label(doc = "An unpacked_wheels repository."),
        "script": attr.label(allow_single_file = True, doc = "Run as `script SITE OUT`."),
    },
)

def _wheel(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    runfiles = ctx.attr.library[DefaultInfo].default_runfiles
    files = {file.short_path: file for file in runfiles.files.to_list()}
    files |= {link.path: link.target_file for link in runfiles.symlinks.to_list()}
    licenses = {name: target.files.to_list()[0] for target, name in ctx.attr.licenses.items()}
    arguments = ["--out", folder.path, "--pyproject", ctx.file.pyproject.path, "--platform", ctx.attr.platform]
    for option, named in [("--files", files), ("--licenses", licenses)]:
        arguments += [option] + ["%s=%s" % (name, file.path) for name, file in named.items()]
    arguments += ["--embedded"] + ctx.attr.embedded
    inputs = files.values() + licenses.values() + [ctx.file.pyproject] + ctx.files.data
    run_tool(ctx, ctx.file._script, arguments, inputs, outputs = [folder], mnemonic = "Wheel")
    return DefaultInfo(files = depset([folder]))

wheel = rule(
    _wheel,
    attrs = TOOL_ATTRS | {
        "data": attr.label_list(allow_files = True, doc = "The files that pyproject.toml names."),
        "embedded": attr.string_list(doc = "The licences of what the libraries link, as SPDX expressions."),
        "library": attr.label(providers = [PythonInfo]),
        "licenses": attr.label_keyed_string_dict(allow_files = True, doc = "Of third parties, with names."),
        "platform": attr.string(),
        "pyproject": attr.label(allow_single_file = True),
        "_script": attr.label(default = "//tools:make_wheel.py", allow_single_file = True),
    },
    doc = "A folder that holds one wheel, since only the package knows the version in its name.",
)
