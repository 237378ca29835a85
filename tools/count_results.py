"""Prints `N passed, N failed`, summed over JUnit files. Skipped tests count as neither."""

import sys
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree


def count(reports: Iterable[Path]) -> tuple[int, int]:
    """Passes and failures. A missing report is one failure: its tests did not build or did not end."""
    passed = failed = 0
    for report in reports:
        if not report.exists():
            failed += 1
            continue
        for case in ElementTree.parse(report).iter("testcase"):
            outcomes = {child.tag for child in case}
            if outcomes & {"failure", "error"}:
                failed += 1
            elif "skipped" not in outcomes:
                passed += 1
    return passed, failed


if __name__ == "__main__":
    print("{} passed, {} failed".format(*count(map(Path, sys.argv[1:]))))
