#!/usr/bin/env bash
# Installs manyarms, without extras, into a new environment: install.sh wheel|git FOLDER
# FOLDER/serve is a layer over it that adds the `serve` extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"${PYTHON:-python3}" -m venv --clear "$2"
if [ "$1" = git ]; then
    package="git+file://$root"
else
    "$2/bin/pip" wheel --quiet --no-deps --wheel-dir "$2/dist" "$root"
    package=$(echo "$2"/dist/*.whl)
fi
"$2/bin/pip" install --quiet --constraint "$root/constraints.txt" "$package"

"$2/bin/python" -m venv --without-pip "$2/serve"
echo "$2"/lib/python*/site-packages > "$(echo "$2"/serve/lib/python*/site-packages)/base.pth"
"$2/serve/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" 'manyarms[serve]'
