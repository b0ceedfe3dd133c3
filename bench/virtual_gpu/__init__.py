"""A GPU that is not there: the real CUDA build of torch, on a shim that keeps books and a clock and computes nothing.

`python -m virtual_gpu SCRIPT` runs any torch program on it. It needs torch alone, and docs/virtual-gpu.md explains it.
"""


class CannotPredict(Exception):
    """The program does something that the virtual GPU cannot follow, or this machine cannot run it."""


tool_packages = {__name__}
"""The packages whose code measures the program and is no part of it. A tool that is built on this one adds its own."""
