"""Slurm: the allocation that a run finds itself in, and the sbatch file that asks for one."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from shardbench.config.sweep import Sweep
from shardbench.envs.command_variables import KEPT_FOR_COMMANDS
from shardbench.schema import credentials
from shardbench.schema.credentials import is_credential
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput, SetupFailed
from shardbench.schema.paths import bundled, own_command
from shardbench.schema.settings import Asked, SlurmSettings

# A step inherits these from its job, and would then get one task's share of the node, or ask for all the job's GPUs.
_PER_TASK = re.compile(
    r"(SLURM|SRUN)_(GPUS$|GPUS_PER_|GRES$|TRES_PER_TASK|CPUS_PER_TASK|NTASKS|NPROCS|EXCLUSIVE|(CPU|GPU|TRES)_BIND)"
)
RENDEZVOUS = "SHARDBENCH_RENDEZVOUS"
_USUAL_MOST_GPUS = 8
_HEADER = "#!/usr/bin/env bash\n# Written by shardbench. Edit it as you like, and submit it with sbatch."


def _slurm(*command: str) -> str:
    variables = os.environ | credentials.as_variables()  # sbatch hands them to the job
    try:
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout.strip()
    except OSError as error:
        raise SetupFailed(f"{command[0]} cannot be run: {error.strerror}. Is Slurm on PATH here?") from error
    except subprocess.CalledProcessError as error:
        raise SetupFailed(f"{command[0]} failed: {error.stderr.strip()}") from error


def is_spare_task() -> bool:
    """Whether this is a further task of `srun -n N`.

    The first controls every node, so the others have nothing to do.
    """
    return os.environ.get("SLURM_PROCID", "0") != "0"


def hosts() -> list[str]:
    """The allocation's nodes, or none when the run belongs on this machine alone."""
    listed = os.environ.get("SLURM_JOB_NODELIST")
    one_task_of_several = "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    if not listed or (listed == os.environ.get("SLURMD_NODENAME") and not one_task_of_several):
        return []
    return _slurm("scontrol", "show", "hostnames", listed).split()


def asked_rendezvous(first_node: str) -> tuple[str | None, int]:
    """The address and the port, or None and 0. Not MASTER_ADDR, which is often left set for some other job."""
    text = os.environ.get(RENDEZVOUS, "").strip()
    parts = re.fullmatch(r"([\w.-]*)(?::(\d{1,5}))?", text.replace("{node}", first_node))
    if not parts or int(parts[2] or 0) > 65535:
        raise BadInput(
            f"{RENDEZVOUS} cannot be '{text}'. Write ADDRESS, ADDRESS:PORT or :PORT, as in {{node}}-ib:29500."
        )
    return parts[1] or None, int(parts[2] or 0)


def gpus_by_host() -> dict[str, int]:
    """How many GPUs the job holds on each node. No variable tells, and a step gets them all only if it asks."""
    job = os.environ.get("SLURM_JOB_ID")
    details = _slurm("scontrol", "show", "job", "--details", job) if job else ""
    found: dict[str, int] = {}
    for nodes, resources in re.findall(r"^ +Nodes=(\S+) .*GRES=(\S*)", details, re.MULTILINE):
        found |= dict.fromkeys(_slurm("scontrol", "show", "hostnames", nodes).split(), _gpus_in(resources))
    return found


def _gpus_in(resources: str) -> int:
    """Count the GPUs of `gpu:a100:8(IDX:0-7)`, or of `gpu(IDX:0-3,6)`, which has no count."""
    if counts := re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?=\(|,|$)", resources):
        return sum(map(int, counts))
    indices = ",".join(re.findall(r"\bgpu[^(,]*\(IDX:([\d,-]+)\)", resources))
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", indices))


def node_command(host: str, number: int, gpus: int) -> list[str]:
    """A node that cannot see the controller's environment makes its own, from the checkout at the same path."""
    of_the_job = {name: text for name, text in os.environ.items() if name.startswith("SLURM_")}
    srun = ["env", *(f"--unset={name}" for name in os.environ if _PER_TASK.match(name))]
    srun += [f"{KEPT_FOR_COMMANDS}{name}={text}" for name, text in of_the_job.items() if not is_credential(name, text)]
    srun += ["srun", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--whole", "--overlap", "--export=ALL"]
    srun += ["--cpu-bind=none", *[f"--gres=gpu:{gpus}"] * (gpus > 0)]  # or every rank may be bound to one core
    start = f'[ -x "$0" ] && exec "$0" -m shardbench node {number}; exec "$1" node {number}'
    return [*srun, "sh", "-c", start, sys.executable, str(bundled("run_benchmark.sh"))]


def _job_size(cases: list[Asked], slurm: SlurmSettings) -> tuple[int, int]:
    """Nodes, and GPUs on each."""
    nodes = max((chosen(case.nodes, 1) for case in cases), default=1)
    on_gpus = [case for case in cases if case.device != "cpu"]
    sized = [(case.world_size, case.nodes) for case in on_gpus if case.world_size != AUTO]
    gpus = chosen(slurm.gpus_per_node, max((-(-ranks // chosen(own, nodes)) for ranks, own in sized), default=0))
    if slurm.gpus_per_node == AUTO and on_gpus and not 0 < gpus <= _USUAL_MOST_GPUS:
        raise BadInput("Slurm must be told how many GPUs a node has: set slurm.gpus_per_node, or device=cpu.")
    for ranks, own in sized if gpus else []:
        needed = -(-ranks // gpus)
        if needed > chosen(own, needed):
            raise BadInput(f"world_size={ranks} does not fit on nodes={own} with {gpus} GPUs each.")
        nodes = max(nodes, needed)
    return nodes, gpus


def sbatch_text(sweep: Sweep, arguments: list[str], out: Path, subcommand: str = "run") -> str:
    """The job names its folder, so that it resumes when it is requeued or submitted again."""
    slurm: SlurmSettings = sweep.slurm
    nodes, gpus = _job_size([case for case in sweep.cases if not case.virtual], slurm)
    whole_nodes = slurm.cpus_per_node == AUTO
    options = {
        "job-name": "shardbench",
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gres": f"gpu:{gpus}" if gpus else AUTO,
        "cpus-per-task": slurm.cpus_per_node,
        "mem": chosen(slurm.memory, "0") if whole_nodes else slurm.memory,  # --exclusive gives every core, but not this
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "output": "shardbench-%j.log",
    }
    lines = [f"#SBATCH --{name}={shlex.quote(str(value))}" for name, value in options.items() if value != AUTO]
    if whole_nodes:
        lines.append("#SBATCH --exclusive  # no other job disturbs the timing")
    words = [*map(shlex.quote, arguments), f"--out {shlex.quote(str(out))}"]
    command = " \\\n  ".join([f"exec {shlex.join(own_command())} {subcommand}", *words])
    body = ["set -euo pipefail", f"cd {shlex.quote(str(Path.cwd()))}", "# It starts itself on each node, with srun."]
    return "\n".join([_HEADER, *lines, "", *body, command, ""])


def write_sbatch(path: Path, text: str) -> None:
    try:
        if path.exists() and path.read_text(errors="replace") != text:
            raise BadInput(f"{path} exists and differs, so it is left as it is. Remove it, or choose another name.")
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from error


def submit(path: Path) -> str:
    """Returns the job's number."""
    return _slurm("sbatch", "--parsable", str(path.absolute())).partition(";")[0]
