"""./bazel on machines with and without Bazel. A local server stands for the release site."""

import hashlib
import http.server
import platform
import shutil
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parents[1]
VERSION = (ROOT / ".bazelversion").read_text().strip()
RELEASE = f"bazel-{VERSION}-linux-{platform.machine().replace('aarch64', 'arm64')}"
TOOLS = "bash chmod curl dirname flock grep mkdir mv readlink rm sha256sum touch tr uname"


def program(name: str) -> str:
    """A script that prints its name and its arguments, one a line."""
    return f'#!/bin/sh\nprintf "%s\\n" "{name}" "$@"\n'


class Site(http.server.ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Download)
        self.files = {f"/{VERSION}/{RELEASE}": program("release")}
        self.requests: list[str] = []


class Download(http.server.BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        self.send_response(200 if self.path in self.server.files else 404)
        self.end_headers()
        self.wfile.write(self.server.files.get(self.path, "").encode())


class Machine:
    """A checkout, an empty home and a PATH with only the basic tools."""

    def __init__(self, root: Path, site: Site) -> None:
        self.bin, self.checkout = root / "bin", root / "checkout"
        self.prefix = root / f"home/.cache/treadle/bazel-{VERSION}"
        self.env = {
            "PATH": str(self.bin),
            "HOME": str(root / "home"),
            "BAZELISK_BASE_URL": f"http://127.0.0.1:{site.server_port}",
        }
        self.bin.mkdir()
        for tool in TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))
        (self.checkout / "tools").mkdir(parents=True)
        for name in (".bazelversion", "tools/bazel"):
            shutil.copy(ROOT / name, self.checkout / name)
        (self.checkout / "bazel").symlink_to("tools/bazel")
        checksum = hashlib.sha256(program("release").encode()).hexdigest()
        (self.checkout / "tools/bazel.sha256").write_text(f"{checksum}  {RELEASE}\n")

    def add(self, name: str, script: str) -> None:
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def start(self, *args: str) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        command = [self.checkout / "bazel", *args]
        return subprocess.Popen(command, env=self.env, stdout=pipe, stderr=pipe, text=True)

    def output(self, *args: str) -> list[str]:
        process = self.start(*args)
        out, err = process.communicate()
        assert process.returncode == 0, err
        return out.splitlines()

    def error(self) -> str:
        process = self.start()
        out, err = process.communicate()
        assert (process.returncode, out) == (1, "")
        return err


@pytest.fixture
def site() -> Iterator[Site]:
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def machine(tmp_path, site) -> Machine:
    return Machine(tmp_path, site)


def test_the_release_is_downloaded_once_and_gets_the_arguments_whole(machine, site):
    assert machine.output("run", "a b") == ["release", "run", "a b"]
    assert machine.output("test") == ["release", "test"]
    assert site.requests == [f"/{VERSION}/{RELEASE}"]


def test_launchers_started_together_share_one_download(machine, site):
    processes = [machine.start() for _ in range(4)]
    assert [process.communicate()[0] for process in processes] == ["release\n"] * 4
    assert len(site.requests) == 1


def test_a_download_with_the_wrong_checksum_is_neither_run_nor_kept(machine, site):
    site.files[f"/{VERSION}/{RELEASE}"] = program("something else")
    assert "does not match its checksum" in machine.error()
    assert not machine.prefix.exists()


def test_a_failed_download_says_what_to_do_and_is_tried_again(machine, site):
    files, site.files = site.files, {}
    assert "BAZELISK_BASE_URL" in machine.error()
    site.files = files
    assert machine.output() == ["release"]


def test_a_release_with_no_checksum_is_not_downloaded(machine, site):
    (machine.checkout / ".bazelversion").write_text("0.0.1\n")
    assert "no checksum for bazel-0.0.1" in machine.error()
    assert site.requests == []


def test_what_an_interrupted_install_left_is_replaced(machine):
    (machine.prefix / "conda-meta").mkdir(parents=True)
    assert machine.output() == ["release"]


def test_bazelisk_is_used_where_it_exists(machine, site):
    machine.add("bazelisk", program("bazelisk"))
    assert machine.output("info") == ["bazelisk", "info"]
    assert site.requests == []


def test_a_call_from_bazelisk_goes_to_the_binary_that_it_chose(machine):
    machine.add("bazelisk", program("bazelisk"))
    machine.add("chosen", program("chosen"))
    machine.env["BAZEL_REAL"] = str(machine.bin / "chosen")
    assert machine.output("info") == ["chosen", "info"]


@pytest.mark.parametrize(("installed", "used"), [(VERSION, True), (VERSION + "0", False), ("6.5.0", False)])
def test_bazel_on_the_path_is_used_only_at_the_right_version(machine, installed, used):
    machine.add("bazel", program(f"bazel {installed}"))
    assert machine.output() == [f"bazel {installed}" if used else "release"]


def test_conda_is_preferred_to_a_download(machine, site):
    machine.add("from-conda", program("conda"))
    machine.add(
        "micromamba",
        '#!/bin/sh\nwhile [ "$1" != -p ]; do shift; done\n'
        f'mkdir -p "$2/bin" "$2/conda-meta" && mv "{machine.bin}/from-conda" "$2/bin/bazel-real"\n',
    )
    assert machine.output("a b") == ["conda", f"--output_user_root={machine.prefix}/share/bazel", "a b"]
    assert site.requests == []


def test_a_failed_conda_install_is_not_taken_for_a_whole_one(machine):
    machine.add("micromamba", "#!/bin/sh\necho no such package >&2\nexit 1\n")
    assert "no such package" in machine.error()
    (machine.bin / "micromamba").unlink()
    assert machine.output() == ["release"]


def test_the_pinned_version_has_a_checksum_for_both_processor_families():
    files = (ROOT / "tools/bazel.sha256").read_text().split()[1::2]
    assert sorted(files) == [f"bazel-{VERSION}-linux-arm64", f"bazel-{VERSION}-linux-x86_64"]
