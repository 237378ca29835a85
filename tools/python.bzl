"""Macros for treadle's libraries, tests and C++ extension."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@rules_python//python:defs.bzl", "py_library", "py_test")

# What development outside Bazel leaves in the source tree.
_LEFTOVERS = ["**/*.so", "**/__pycache__/**", "**/*.egg-info/**", "**/.hypothesis/**"]

def files(include, exclude = []):
    """A glob without the leftovers of other builds."""
    return native.glob(include, exclude = exclude + _LEFTOVERS, allow_empty = True)

def source_library(name, include = ["src/**"], exclude = [], data = [], **kwargs):
    """A library of the modules and data files under a package's src/ folder."""
    paths = files(include, exclude)
    py_library(
        name = name,
        srcs = [path for path in paths if path.endswith(".py")],
        data = [path for path in paths if not path.endswith(".py")] + data,
        imports = ["src"],
        **kwargs
    )

def pytest_test(name, tests, data = [], deps = [], timeout = "long", **kwargs):
    """Runs pytest on the files `tests`, in one process."""
    main = Label("//tools:pytest_main.py")
    py_test(
        name = name,
        srcs = tests + [main],
        main = main,
        args = ["$(rootpath {})".format(test) for test in tests],
        data = data + [Label("//:pyproject.toml")],
        deps = deps + [Label("@pypi//hypothesis"), Label("@pypi//pytest")],
        timeout = timeout,
        **kwargs
    )

def package_test(name, data = [], **kwargs):
    """Runs every test under a package's tests/ folder, since importing torch once a file is slow."""
    tests = files(["tests/**/test_*.py"])
    pytest_test(name = name, tests = tests, data = data + files(["tests/**"], exclude = tests), **kwargs)

def pybind_extension(name, package, srcs, copts = [], **kwargs):
    """A library of the one extension module `name`, in the folder `package`."""
    binary = "{}/{}.so".format(package, name)
    cc_binary(
        name = binary,
        srcs = srcs,
        copts = copts,
        linkopts = ["-fopenmp"],
        linkshared = True,
        local_defines = ["MODULE=" + name],
        deps = [Label("@pypi//:pybind11_headers")],
        **kwargs
    )
    py_library(name = name, data = [binary], **kwargs)
