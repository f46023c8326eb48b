#!/usr/bin/env bash
# Installs manyarms on a node, in ~/manyarms-venv, and puts that first on the PATH of the launcher's shells.
# PYTHON names the interpreter. Every node needs the same version of it.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=~/manyarms-venv
python=${PYTHON:-python3}

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    if ! "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "$(hostname): $python must be Python 3.11 or later, with venv (Debian's python3-venv)." >&2
        exit 1
    fi
    "$python" -m venv --clear "$venv"
fi

install() { "$venv/bin/python" -m pip install --quiet --constraint constraints.txt "$@"; }
install --requirement cluster/requirements.txt
install --no-build-isolation .

# `ray job submit` quotes its command, so a path that starts with ~ cannot name the entry script.
ln -sf "$PWD/cluster/submit.py" "$venv/bin/manyarms-submit"

# `ray submit` calls plain `python`, after reading ~/.bashrc.
line='export PATH="$HOME/manyarms-venv/bin:$PATH"'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
