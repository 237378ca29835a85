"""A program that kills a private Ray instance when its input closes, however the controller has ended.

Left alone, Ray's agents outlive a killed controller by a minute.
"""

import contextlib
import sys

import psutil

MARK = "TREADLE_RAY_INSTANCE"  # in the environment of all that the instance starts


def kill_marked(instance: str) -> bool:
    found = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == instance]
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return bool(found)


if __name__ == "__main__":
    sys.stdin.read()
    while kill_marked(sys.argv[1]):  # one may have started another meanwhile
        pass
