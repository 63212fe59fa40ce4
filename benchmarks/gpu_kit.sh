#!/bin/sh
# Installs the kit beside this file, without a network, and runs benchmarks/gpu_all.py with the same arguments.
# PYTHON, which is python3 by default, must have PyTorch. All that is printed also goes to report.txt.
set -eu
cd "$(dirname "$0")"
python=$(command -v "${PYTHON:-python3}")
kit=$PWD/unpacked

if ! cmp -s SHA256SUMS "$kit/installed"; then
    sha256sum --quiet -c SHA256SUMS
    rm -rf "$kit"
    cat piece-* | tar x
    tar xf "$kit/source.tar" -C "$kit"
    wanted=$(cat "$kit/python-version")
    found=$("$python" -c 'import sys; print("{}.{}".format(*sys.version_info))')
    if [ "$found" != "$wanted" ]; then
        echo "This kit is for Python $wanted. Pack it again with: make gpu-kit ARGS=--python-version=$found" >&2
        exit 1
    fi
    "$python" -c 'import torch'
    offline="--quiet --disable-pip-version-check --no-index --no-compile --find-links=wheels"
    cd "$kit"
    "$python" -m venv env
    env/bin/python -m pip install $offline -r ours.txt
    env/bin/python -m pip install $offline --no-deps --no-build-isolation --editable source
    chmod -R +x env/lib/python*/site-packages/nvidia/cu13/compute-sanitizer  # Its wheel marks no file as a program.
    "$python" -c 'import onnx, onnxruntime, onnxscript, transformers' 2> /dev/null ||
        env/bin/python -m pip install $offline --target exporter -r exporter.txt
    # The exporter's packages serve only PyTorch's side.
    printf '#!/bin/sh\nPYTHONPATH="%s" exec "%s" "$@"\n' "$kit/exporter" "$python" > torch-python
    chmod +x torch-python
    cp ../SHA256SUMS installed
fi

cd "$kit/source"
{
    status=0
    "$kit/env/bin/python" -u -m benchmarks.gpu_all --torch-python "$kit/torch-python" "$@" 2>&1 || status=$?
    echo $status > "$kit/status"
} | tee "$kit/../report.txt"
exit "$(cat "$kit/status")"
