# shellcheck shell=bash
# Sourced by the runners. `activate LOCK` sets $bin to the programs of locks/LOCK.txt's environment, made if need be.

activate() {
  local root candidate status
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  for candidate in ${SHARDBENCH_PYTHON:+"$SHARDBENCH_PYTHON"} python3 python3.11 python3.12 python3.10 python; do
    command -v "$candidate" > /dev/null || continue
    status=0
    # shellcheck disable=SC2034  # the runner reads it
    bin=$("$candidate" -S "$root/scripts/bootstrap.py" "$1") || status=$?
    case $status in
      0) export SHARDBENCH_USERS_PYTHONPATH="${PYTHONPATH-}" PYTHONPATH="$root/bench" && return ;;
      126 | 127) ;; # too old, or a shim that leads nowhere
      *) exit "$status" ;;
    esac
  done
  echo "shardbench needs Python 3.10 or later. Put one on PATH, or name it in SHARDBENCH_PYTHON." >&2
  exit 1
}
