#!/bin/sh
# Compiles a model for each target and publishes the bundles in the new folder OUT, or publishes nothing.
# It stops with kiln's exit code: 3 if a gate of SPEC is missed, or if work has fallen back or become slower since the
# release in LAST. Latency differs by target, so for spec.json, a file spec.TARGET.json beside it is used if there is one.
#
#   SERVER    the service; without it, the model is compiled here
#   SAMPLES   an .npz of inputs to calibrate on, to measure similarity on, and to verify on
#   TARGETS   presets, separated by spaces
set -eu

refuse() {
    echo "$1" >&2
    exit 2
}

[ $# -eq 3 ] || [ $# -eq 4 ] || refuse "usage: release.sh MODEL SPEC OUT [LAST]"
model=$1 spec=$2 out=${3%/} last=${4-}
[ ! -e "$out" ] || refuse "$out is already published."
[ -z "$last" ] || [ -f "$last/SHA256SUMS" ] || refuse "$last is not a release: it has no SHA256SUMS."

# Beside OUT, so that publishing is one rename.
mkdir -p "$(dirname "$out")"
work=$(mktemp -d "$out.XXXXXX")
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
mkdir "$work/release"

for target in ${TARGETS:-x86-64-v3 aarch64}; do
    echo "== $target"
    own=${spec%.json}.$target.json
    [ -f "$own" ] || own=$spec
    kiln compile "$model" --spec "$own" --target "$target" --out "$work/$target" \
        ${SAMPLES:+--samples "$SAMPLES"} ${SERVER:+--server "$SERVER"}
    if [ -n "$last" ] && grep -qF " $target.placement.json" "$last/SHA256SUMS"; then
        kiln diff "$last/$target.placement.json" "$work/$target" --fail-on-regression
    else
        echo "No earlier release has $target, so nothing is compared."
    fi
    tar -czf - -C "$work/$target" . >"$work/release/$target.tar.gz"
    for report in placement benchmark accuracy; do
        [ ! -f "$work/$target/$report.json" ] || cp "$work/$target/$report.json" "$work/release/$target.$report.json"
    done
done

(cd "$work/release" && sha256sum -- *.tar.gz *.json >SHA256SUMS)
mv "$work/release" "$out"
echo "Published $out."
