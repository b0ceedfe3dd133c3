"""A worker's entry point. Its arguments are the controller's pid, then `serve FD DEVICE NEED...` or `JOB FOLDER`."""

import gc
import sys
from pathlib import Path

from shardbench.worker.processes import die_with_parent


def main(parent: str, job: str, *arguments: str) -> None:
    die_with_parent(int(parent))  # before the imports, which take many seconds
    gc.disable()  # imports leave next to no garbage, so looking for it only slows them
    from shardbench.worker import agent, server

    if job == "serve":  # which goes on importing, and then turns the collector on
        replies_fd, device, *needs = arguments
        server.serve(int(replies_fd), device, needs)
        return
    gc.enable()
    if job == "train":
        agent.launch_ranks(Path(arguments[0]), "spawn")
    else:
        server.JOBS[job](Path(arguments[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
