#!/usr/bin/env bash
# Runs a script with the controller's Python, as in: scripts/python.sh scripts/costs/overhead.py
set -euo pipefail
# shellcheck source=scripts/activate.sh
source "$(dirname "$(readlink -f "$0")")/activate.sh"
activate controller
exec "$bin/python" "$@"
