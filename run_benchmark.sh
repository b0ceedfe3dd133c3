#!/usr/bin/env bash
# Sets up what is missing, then runs shardbench: ./run_benchmark.sh [COMMAND] [CONFIG] [key=value ...] [--out DIR]
set -euo pipefail
# shellcheck source=scripts/activate.sh
source "$(dirname "$(readlink -f "$0")")/scripts/activate.sh"
# These must work with no network, so they take a Python that has torch as it is, and set nothing up.
if [[ ${1-} == selfcheck || (${1-} == calibrate && $* != *env=*) ]]; then
  for python in ${SHARDBENCH_PYTHON:+"$SHARDBENCH_PYTHON"} python python3; do
    if "$python" -c 'import sys, importlib.util as u; sys.exit(not u.find_spec("torch"))' 2> /dev/null; then
      PYTHONPATH=$(dirname "$(readlink -f "$0")")/bench PYTHONSAFEPATH=1 exec "$python" -m shardbench "$@"
    fi
  done
fi
activate controller
export SHARDBENCH_USERS_PYTHONSAFEPATH=${PYTHONSAFEPATH-}
PYTHONSAFEPATH=1 exec "$bin/python" -m shardbench "$@"
