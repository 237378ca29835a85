# Not "treadle": the runfiles folder of that name would join the Python namespace.
workspace(name = "treadle_repo")

load("//tools:repositories.bzl", "treadle_repositories")

treadle_repositories()
