"""The repositories that treadle's targets need."""

load("@bazel_tools//tools/build_defs/repo:utils.bzl", "maybe")
load(":environment.bzl", "python_environment", "python_wheels")

def _named_file_impl(ctx):
    path = ctx.getenv(ctx.attr.variable)
    ctx.file("copy", ctx.read(ctx.workspace_root.get_child(path), watch = "yes") if path else "")
    ctx.file("BUILD.bazel", 'exports_files(["copy"])')

named_file = repository_rule(
    implementation = _named_file_impl,
    doc = "Makes the file that an environment variable names an input, so that a cached test follows it.",
    attrs = {"variable": attr.string(mandatory = True)},
)

def python_environments(only = []):
    """Declares each locked environment, for WORKSPACE and Bzlmod alike.

    Args:
        only: the distributions that `@pypi` holds, with what they need; by default the whole lock.
    """
    python_environment(
        name = "pypi",
        lock = Label("//third_party/python:requirements.txt"),
        cpu_torch = Label("//third_party/python:torch-cpu.txt"),
        only = only,
    )
    python_environment(name = "ascend", lock = Label("//third_party/python:ascend.txt"))
    python_environment(name = "servers", lock = Label("//third_party/python:servers.txt"))
    python_wheels(name = "megatron_core", lock = Label("//third_party/python:megatron.txt"), python_version = "3.12")
    python_wheels(
        name = "transformer_engine",
        lock = Label("//third_party/python:transformer_engine.txt"),
        python_version = "3.12",
    )

_RUNTIME_PAIR = """\
load("@bazel_tools//tools/python:toolchain.bzl", _py_runtime_pair = "py_runtime_pair")

py_runtime_pair = _py_runtime_pair
"""

def _builtin_rules_impl(ctx):
    forwarded = ["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(name) for name in ctx.attr.rules]
    ignored = ["def {}(**_kwargs):\n    pass\n".format(name) for name in ctx.attr.ignored]
    ctx.file(ctx.attr.path, "\n".join([ctx.attr.header] + forwarded + ignored))
    ctx.file(ctx.path(ctx.attr.path).dirname.get_child("BUILD.bazel"))

_builtin_rules = repository_rule(
    implementation = _builtin_rules_impl,
    doc = "Offers the rules built into Bazel 7 under the name of a rule set, so that nothing is downloaded.",
    attrs = {
        "header": attr.string(doc = "Text to start the file with."),
        "ignored": attr.string_list(doc = "Rules that Bazel's own BUILD files load but no target needs."),
        "path": attr.string(doc = "The .bzl file to write.", mandatory = True),
        "rules": attr.string_list(doc = "Rules to forward."),
    },
)

def treadle_repositories(only = []):
    """Sets up a WORKSPACE. A repository that the caller has already defined is kept.

    Args:
        only: the distributions that `@pypi` holds, with what they need; by default the whole lock.
    """
    maybe(
        _builtin_rules,
        name = "rules_python",
        path = "python/defs.bzl",
        header = _RUNTIME_PAIR,
        rules = ["py_binary", "py_library", "py_runtime", "py_test"],
    )
    maybe(
        _builtin_rules,
        name = "rules_cc",
        path = "cc/defs.bzl",
        rules = ["cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite"],
    )
    maybe(_builtin_rules, name = "bazel_skylib", path = "bzl_library.bzl", ignored = ["bzl_library"])
    if not native.existing_rule("pypi"):
        python_environments(only)
        native.register_toolchains("@pypi//:toolchain")
    maybe(named_file, name = "algos_vectors", variable = "ALGOS_VECTORS")
