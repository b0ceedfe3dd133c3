"""Which environment variables may change a result."""

import re

READ_BY_LIBRARIES = re.compile(
    r"(VGPU|(PY)?TORCH\w*|NCCL|CUDA(?!_VISIBLE)|CUBLAS(LT)?|CUDNN|TRITON|FSDP|DS|BNB|TRANSFORMERS|ACCELERATE|PEFT|OMP)_"
    r"|DISABLE_ADDMM|PYTHONOPTIMIZE"
)
"""Many of these are looked up in compiled code, where that cannot be seen."""

_LOGIN_VARIABLES = re.compile(
    r"_|PWD|OLDPWD|SHLVL|SHELL|USER|LOGNAME|HOSTNAME|TERM\w*|COLORTERM|COLUMNS|LINES|(NO|FORCE)_COLOR|\w*DISPLAY|TZ"
    r"|LANG|LC_\w+|TE?MP(DIR)?|PATH|LD_\w+|\w*_(PROXY|proxy)|(CUDA|NVIDIA)_VISIBLE_DEVICES|MASTER_(ADDR|PORT)"
    r"|(SLURM|SSH|TMUX|VSCODE|XDG|DBUS|JPY|PYTEST|GITHUB|RUNNER|SHARDBENCH|WANDB|TTY)(_\w*)?"
)


def may_change_results(name: str) -> bool:
    """False for those that describe the terminal, the login or the Slurm job, which differ at every resume."""
    return not _LOGIN_VARIABLES.fullmatch(name)
