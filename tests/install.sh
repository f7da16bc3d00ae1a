#!/usr/bin/env bash
# Usage: tests/install.sh PYTHON...
# Installs the committed tree in each way on each Python, and runs the README's first program.
# With each CUDA extra, it also compiles kernels.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

git clone --quiet "$checkout" source
"$1" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --sdist --outdir dist source >build.log
awk '/^```python/ {inside = 1; next} inside && /^```/ {exit} inside' source/README.md >first.py
cp source/tests/cuda/test_toolkit.py source/tests/assembler.py .

check() {
    env/bin/pip uninstall --quiet --yes asyncaccel 2>/dev/null
    env/bin/pip install --quiet "$1"
    ASYNCACCEL_CACHE_DIR=$(mktemp -d -p .) env/bin/python first.py | grep -qF 'array([ 6.,  8., 10., 12., 14.])'
    echo "ok: $(env/bin/python --version), ${1##*/}"
}

for python in "$@"; do
    "$python" -m venv --clear env
    rm -rf wheel
    env/bin/pip wheel --quiet --no-deps --wheel-dir wheel dist/*.tar.gz
    for origin in wheel/*.whl dist/*.tar.gz "git+file://$scratch/source"; do check "$origin"; done
    export CUDA_VISIBLE_DEVICES=
    for extra in cuda12 cuda13; do
        "$python" -m venv --clear env
        check "$(echo wheel/*.whl)[$extra]"
        { env/bin/python -c 'import asyncaccel; asyncaccel.device("cuda")' 2>&1 || true; } | grep 'CUDA is not available: '
        env/bin/pip install --quiet pytest
        ASYNCACCEL_CACHE_DIR=$(mktemp -d -p .) env/bin/pytest --quiet test_toolkit.py
    done
    unset CUDA_VISIBLE_DEVICES
done
