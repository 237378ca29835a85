"""`treadle report`: one HTML page of some runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle.trainer import report


def steps(text: str) -> list[int]:
    return [int(step) for step in text.split(",")]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="treadle report",
        description="Writes one page of the runs' curves, times and transcripts, also while they run.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run.dir")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="by default report.html, in the run's folder or, for several runs, here",
    )
    parser.add_argument(
        "--steps",
        type=steps,
        default=[],
        metavar="N,N",
        help="whose transcripts to show; by default a spread",
    )
    arguments = parser.parse_intermixed_args(argv)
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))  # where the user of `bazel run` stands
    try:
        written = report.write_report(arguments.runs, arguments.output, arguments.steps)
    except report.ReportError as error:
        print(report.as_text(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    print(report.as_text("\n".join([*written.notes, f"The report is in {written.path}."])))


if __name__ == "__main__":
    main()
