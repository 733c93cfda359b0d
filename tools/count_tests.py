"""Prints `N passed, N failed` for the test cases of one run, and fails unless that run was a success."""

import argparse
import collections
import json
import pathlib
import sys
import urllib.parse
import urllib.request
from xml.etree import ElementTree


def count_junit(report: pathlib.Path, succeeded: bool) -> collections.Counter[str]:
    """The outcomes in a JUnit report. A run that failed outside every case counts as one failure."""
    counts: collections.Counter[str] = collections.Counter()
    for case in ElementTree.parse(report).iter("testcase") if report.is_file() else []:
        tags = {child.tag for child in case}
        counts["failed" if tags & {"error", "failure"} else "skipped" if "skipped" in tags else "passed"] += 1
    if not succeeded:
        counts["failed"] = counts["failed"] or 1
    return counts


def count_bazel(events: pathlib.Path) -> collections.Counter[str]:
    """The outcomes of all tests in a build event file. A target that did not build counts as one failure."""
    counts: collections.Counter[str] = collections.Counter()
    for event in map(json.loads, events.read_text("utf-8").splitlines() if events.is_file() else []):
        if result := event.get("testResult"):
            outputs = {output["name"]: output["uri"] for output in result.get("testActionOutput", [])}
            path = urllib.request.url2pathname(urllib.parse.urlparse(outputs.get("test.xml", "")).path)
            counts += count_junit(pathlib.Path(path), result["status"] == "PASSED")
        elif "completed" in event and not event["completed"].get("success"):
            counts["failed"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--status", type=int, required=True, help="the run's exit status")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--bazel-events", type=pathlib.Path)
    source.add_argument("--junit", type=pathlib.Path)
    parser.add_argument("--install-status", type=int, help="that of check_install.py, which is one more case")
    args = parser.parse_args()
    counts = count_junit(args.junit, not args.status) if args.junit else count_bazel(args.bazel_events)
    failed = counts["failed"] or int(args.status != 0)
    passed = counts["passed"] + (args.install_status == 0)
    failed += bool(args.install_status)
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{passed} passed, {failed} failed{skipped}")
    sys.exit(bool(failed or not counts["passed"]))


if __name__ == "__main__":
    main()
