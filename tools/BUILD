load(":sources.bzl", "sources")

sources()

exports_files(glob(["*"]))
