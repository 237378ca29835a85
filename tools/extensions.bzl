"""The locked Python environments, for Bzlmod."""

load(":repositories.bzl", "python_environments")

def _python_impl(ctx):
    python_environments([
        name
        for module in ctx.modules
        if module.is_root
        for tag in module.tags.install
        for name in tag.only
    ])

python = module_extension(
    implementation = _python_impl,
    tag_classes = {
        "install": tag_class(
            doc = "Lets the root module keep `@pypi` to some distributions and what they need.",
            attrs = {"only": attr.string_list(mandatory = True)},
        ),
    },
)
