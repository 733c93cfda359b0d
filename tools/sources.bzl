"""Collects source files across packages, for the checks of the whole tree."""

# What `pip install` leaves in the source tree. Bazel builds its own.
BUILT_IN_PLACE = ["**/*.so", "**/*.failure", "**/__pycache__/**", "**/_kfac_jax/**"]

def sources():
    """Declares `:sources`, the files of this package and of all packages below it."""
    below = native.subpackages(include = ["**"], allow_empty = True)
    native.filegroup(
        name = "sources",
        srcs = native.glob(["**"], exclude = BUILT_IN_PLACE) +
               ["//%s/%s:sources" % (native.package_name(), package) for package in below],
        visibility = ["//visibility:public"],
    )
