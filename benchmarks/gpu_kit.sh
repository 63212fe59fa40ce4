#!/bin/sh
# Unpacks the kit beside this file, and runs benchmarks/gpu_all.py with the same arguments.
# PYTHON, which is python3 by default, must have PyTorch. After that, env/bin/python runs anything in source/.
set -eu
cd "$(dirname "$0")"
kit=$PWD
python=$(command -v "${PYTHON:-python3}")

if [ ! -d env ]; then
    mkdir -p site
    cat piece-* | tar x -I 'xz -T0' -C site
    found=$("$python" -c 'import sys; print("{}.{}".format(*sys.version_info))')
    if [ "$found" != "$(cat site/python-version)" ]; then
        echo "This kit is for another Python. Pack it again with: make gpu-kit ARGS=--python-version=$found" >&2
        exit 1
    fi
    theirs=$("$python" -c 'import importlib.metadata as m; print(m.distribution("torch").locate_file(""))')
    "$python" -m venv --without-pip env
    # The kit's packages come before the machine's.
    printf '%s\n' "$kit/source" "$kit/source/client" "$kit/site" "$theirs" > "env/lib/python$found/site-packages/kit.pth"
    printf '#!%s\nimport tensorkiln_launcher\ntensorkiln_launcher.main()\n' "$kit/env/bin/python" > env/bin/kiln
    chmod +x env/bin/kiln
fi

rm -rf source
mkdir source
tar xf source.tar.gz -C source
cd source
exec "$kit/env/bin/python" -u -m benchmarks.gpu_all --torch-python "$python" "$@"
