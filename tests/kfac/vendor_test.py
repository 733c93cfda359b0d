"""The vendoring script, on a small stand-in for the release."""

import hashlib
import importlib.util
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "third_party" / "kfac_jax"
RELEASE = {
    "kfac_jax/__init__.py": "from kfac_jax._src import a\n",
    "kfac_jax/_src/a.py": "one\n\ntwo\nthree\n",
    "kfac_jax-0.0.8.dist-info/licenses/LICENSE": "terms\n",
}
PATCH = """A header.

--- a/kfac_jax/_src/a.py
+++ b/kfac_jax/_src/a.py
@@ -1,2 +1,3 @@
 one
+more

@@ -4 +5 @@
-three
+four
--- /dev/null
+++ b/kfac_jax/_src/b.py
@@ -0,0 +1 @@
+new
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def script(tmp_path):
    for name, text in RELEASE.items():
        write(tmp_path / "site" / name, text)
    sums = (f"{hashlib.sha256(text.encode()).hexdigest()}  {name}\n" for name, text in RELEASE.items())
    write(tmp_path / "SHA256SUMS", "".join(sums))
    write(tmp_path / "patches" / "1.patch", PATCH)
    write(tmp_path / "vendor.py", (FOLDER / "vendor.py").read_text())
    spec = importlib.util.spec_from_file_location("vendor", tmp_path / "vendor.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_patches_renames_and_keeps_the_licence(script, tmp_path):
    script.vendor(tmp_path / "site", out := tmp_path / "out")
    assert (out / "__init__.py").read_text().endswith("from flaxlap.kfac._kfac_jax._src import a\n")
    notice, text = (out / "_src" / "a.py").read_text().split("\n", 1)
    assert notice.startswith("# Changed") and text == "one\nmore\n\ntwo\nfour\n"
    assert (out / "_src" / "b.py").read_text() == "new\n"
    assert (out / "LICENSE").read_text() == "terms\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("site/kfac_jax/_src/a.py", "other\n", "a.py is missing or is not the file of"),
        ("patches/2.patch", PATCH, "2.patch does not fit"),
    ],
)
def test_writes_nothing_from_the_wrong_source(script, tmp_path, name, text, message):
    write(tmp_path / name, text)
    with pytest.raises(script.VendorError, match=message):
        script.vendor(tmp_path / "site", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_each_patch_names_its_test():
    patches = sorted(FOLDER.glob("patches/*.patch"))
    assert patches
    for patch in patches:
        header = patch.read_text().partition("\n--- ")[0]
        assert re.match(r"(Fixes|Adds): .*\nTest: tests/kfac/\w+_test.py", header, re.DOTALL), patch.name
