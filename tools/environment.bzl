"""A hash-locked Python environment as a repository."""

_BUILD = """\
load("@rules_cc//cc:defs.bzl", "cc_library")
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

exports_files(["python"])

py_runtime(
    name = "runtime",
    interpreter = "python",
    python_version = "PY3",
    stub_shebang = "#!{python}",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

cc_library(
    name = "pybind11_headers",
    hdrs = glob(["include/**/*.h"], allow_empty = True),
    includes = ["include/pybind11", "include/python"],
)
"""

# The interpreter already sees the distribution; the target records who needs it.
_DISTRIBUTION = """\
load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "{name}",
    visibility = ["//visibility:public"],
)
"""

_WHEELS = """\
load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "wheels",
    data = glob(["site/**"]),
    imports = ["site"],
    visibility = ["//visibility:public"],
)
"""

_SUITABLE = """\
import ensurepip, os, sys, sysconfig
assert (3, 11) <= sys.version_info[:2] <= (3, 13)
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
"""

def _find_python(ctx):
    chosen = ctx.getenv("TREADLE_PYTHON")
    candidates = [chosen] if chosen else ["python3", "python3.13", "python3.12", "python3.11"]
    for python in candidates:
        if ctx.execute([python, "-I", "-c", _SUITABLE]).return_code == 0:
            return python
    fail(
        "treadle needs Python 3.11 to 3.13 with venv and its C headers (on Debian, python3-venv and " +
        "python3-dev), and tried {}. Set TREADLE_PYTHON to one.".format(", ".join(candidates)),
    )

def _python_environment_impl(ctx):
    cache = ctx.getenv("XDG_CACHE_HOME") or ctx.getenv("HOME") + "/.cache"
    torch = ctx.getenv("TREADLE_TORCH") or ("cuda" if ctx.which("nvidia-smi") else "auto")
    for label in [ctx.attr._installer, ctx.attr.lock, ctx.attr.cpu_torch]:
        if label:
            ctx.watch(label)

    command = [_find_python(ctx), "-I", ctx.path(ctx.attr._installer), "--lock", ctx.path(ctx.attr.lock)]
    command += ["--cache", cache + "/treadle/environments", "--torch", torch, "--only"] + ctx.attr.only
    if ctx.attr.cpu_torch:
        command += ["--cpu-torch", ctx.path(ctx.attr.cpu_torch)]
    ctx.report_progress("Installing the locked Python packages")
    result = ctx.execute(command, timeout = 7200)
    if result.return_code:
        fail(result.stderr)
    environment = json.decode(result.stdout)

    # If the cache is cleared, Bazel runs this rule again.
    ctx.watch(environment["marker"])

    # The path holds the hash of the lock. This script is an input of every target that runs on the
    # environment, so cached results follow the lock.
    python = environment["folder"] + "/bin/python"
    ctx.file("python", "#!/bin/sh\nexec '{}' \"$@\"\n".format(python), executable = True)
    ctx.file("BUILD.bazel", _BUILD.format(python = python))
    if "pybind11" in environment["names"]:
        ctx.symlink(environment["headers"], "include/python")
        ctx.symlink(environment["site_packages"] + "/pybind11/include", "include/pybind11")

    # Spelt as in the repository that rules_python's pip.parse makes.
    for name in environment["names"]:
        name = name.replace("-", "_")
        ctx.file(name + "/BUILD.bazel", _DISTRIBUTION.format(name = name))

python_environment = repository_rule(
    implementation = _python_environment_impl,
    doc = """Installs a lock the first time that a target needs it.

`@NAME//:python` is its interpreter, `@NAME//:toolchain` offers that to the Python rules, and
`@NAME//DISTRIBUTION` stands for each distribution.""",
    attrs = {
        "cpu_torch": attr.label(doc = "A pin of torch to prefer on a machine with no NVIDIA GPU."),
        "lock": attr.label(doc = "Requirements with hashes and `# via` lines.", mandatory = True),
        "only": attr.string_list(doc = "If given, install just these distributions and what they need."),
        "_installer": attr.label(default = Label("//tools:environment.py")),
    },
)

def _python_wheels_impl(ctx):
    ctx.watch(ctx.attr.lock)
    command = [ctx.path(ctx.attr._python), "-I", "-m", "pip", "install", "--target", "site", "--no-compile"]
    command += ["--no-deps", "--require-hashes", "--only-binary=:all:", "-r", ctx.path(ctx.attr.lock)]
    command += ["--python-version", ctx.attr.python_version, "--ignore-requires-python"]
    result = ctx.execute(command, timeout = 1800)
    if result.return_code:
        fail(result.stderr)
    ctx.file("BUILD.bazel", _WHEELS)

python_wheels = repository_rule(
    implementation = _python_wheels_impl,
    doc = "Unpacks wheels that are made for another Python, as the library `@NAME//:wheels` on top of `@pypi`.",
    attrs = {
        "lock": attr.label(doc = "Requirements with hashes.", mandatory = True),
        "python_version": attr.string(doc = "The Python whose wheels to take.", mandatory = True),
        "_python": attr.label(default = Label("@pypi//:python")),
    },
)
