"""Empty stand-ins for the rule sets that Bazel 8 would otherwise download for every WORKSPACE."""

def _stub(ctx):
    ctx.file("BUILD", "")
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

_stub_repo = repository_rule(_stub, attrs = {"files": attr.string_dict()})

def _noop(name):
    return "def %s(**_kwargs):\n    pass\n" % name

def stub_default_repositories():
    _stub_repo(name = "rules_cc", files = {
        "cc/private/toolchain/BUILD": "",
        "cc/private/toolchain/cc_configure.bzl": _noop("cc_configure"),
        "cc/toolchains/BUILD": "",
        "cc/toolchains/toolchain_config_utils.bzl": "MSVC_ENVVARS = []\n",
    })
    _stub_repo(name = "rules_java", files = {
        "java/BUILD": "",
        "java/rules_java_deps.bzl": _noop("rules_java_dependencies"),
        "java/repositories.bzl": _noop("rules_java_toolchains"),
    })
    _stub_repo(name = "bazel_features", files = {"deps.bzl": _noop("bazel_features_deps")})
    _stub_repo(name = "com_google_protobuf", files = {"protobuf_deps.bzl": _noop("protobuf_deps")})
    _stub_repo(name = "rules_python", files = {
        "python/BUILD": """
toolchain_type(name = "type")
toolchain(name = "autodetecting_toolchain", toolchain = ":type", toolchain_type = ":type", visibility = ["//visibility:public"])
""",
        "python/repositories.bzl": _noop("py_repositories"),
    })
    _stub_repo(name = "rules_shell", files = {
        "shell/BUILD": "",
        "shell/sh_binary.bzl": "def sh_binary(**kwargs):\n    native.filegroup(**kwargs)\n",
    })
    _stub_repo(name = "remote_coverage_tools", files = {
        "BUILD": """
package(default_visibility = ["//visibility:public"])
filegroup(name = "coverage_report_generator")
filegroup(name = "lcov_merger")
""",
    })
