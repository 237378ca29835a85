"""A program that kills a private Ray instance once the controller has ended, however it did.

Left alone, Ray's agents outlive a killed controller by a minute. The controller writes a line to this
program's input when Ray is up; the processes that it has started by then, after this one, are Ray's.
"""

import contextlib
import select
import sys

import psutil


def main(controller: psutil.Process, spared: set[int]) -> None:
    found: set[psutil.Process] = set()
    starting = True
    while starting:
        starting = not select.select([sys.stdin], [], [], 0.2)[0]
        with contextlib.suppress(psutil.Error):
            for child in controller.children():
                if child.pid not in spared:
                    found |= {child, *child.children(recursive=True)}
    sys.stdin.read()
    for process in found:
        with contextlib.suppress(psutil.Error):  # psutil also refuses an id that another process has taken
            process.kill()


if __name__ == "__main__":
    main(psutil.Process(int(sys.argv[1])), {psutil.Process().pid, *map(int, sys.argv[2:])})
