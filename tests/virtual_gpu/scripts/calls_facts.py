"""The host's time for Python."""

import importlib
import os
import sys
import threading

import torch
from probing import answer, empty, fact, timed

from virtual_gpu import runtime

CALLS = 10_000


def nothing():
    pass


def many():
    for _ in range(CALLS):
        nothing()


def host_s(work):
    empty(8).zero_()  # the clock starts with the first launch
    return timed(work)["LAUNCH"] - timed(nothing)["LAUNCH"]


@fact
def calls():
    return host_s(many)


@fact
def behind_a_long_kernel():
    square = empty(16384, 16384)
    return [sum(timed(lambda: (square @ square, square @ square, after())).values()) for after in (nothing, many)]  # noqa: B023


@fact
def in_the_backward_pass():
    def backward_with(hook):
        weight = empty(2048, requires_grad=True)
        weight.register_hook(lambda _: hook())
        (2 * weight).sum().backward()

    return host_s(lambda: backward_with(many)) - host_s(lambda: backward_with(nothing))


@fact
def in_a_thread():
    def beside():
        thread = threading.Thread(target=many)
        thread.start()
        thread.join()

    return host_s(beside)


@fact
def in_an_import():
    def afresh():
        sys.modules.pop("fractions", None)
        importlib.import_module("fractions")

    return host_s(afresh)


@fact
def in_a_forked_child():
    if not (child := os.fork()):
        before = sum(runtime.now())
        many()
        os._exit(sum(runtime.now()) != before)
    return os.waitpid(child, 0)[1]


@fact
def thrown_into():
    def catching():
        try:
            yield
        except KeyError as error:
            yield error.args[0]

    next(generator := catching())
    return generator.throw(KeyError("caught"))


@fact
def kernels_alone():
    square, before = empty(8192, 8192), runtime.kernel_seconds()
    many()
    torch.mm(square, square)
    return runtime.kernel_seconds() - before


answer()
