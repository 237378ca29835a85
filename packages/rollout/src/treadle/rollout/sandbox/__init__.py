"""Runs the code that a model wrote."""

from treadle.rollout.sandbox.sandbox import Execution, Sandbox, SandboxOptions, ToolFailure, Workspace

__all__ = ["Execution", "Sandbox", "SandboxOptions", "ToolFailure", "Workspace"]
