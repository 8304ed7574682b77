#!/usr/bin/env bash
# Checks and times ringbatch on a GPU within 8 minutes, the most telling steps first, and writes one report.
# Usage: bench/gpu_check.sh [REPORT]. It installs nothing. On an offline machine it needs gpu_kit/: see docs/gpu.md.
set -uo pipefail
report=$(realpath "${1:-gpu_report.txt}")
cd "$(dirname "$0")/.."
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD:$packages${PYTHONPATH:+:$PYTHONPATH}"
for video in gpu_kit/video/*; do
    [ -f "$video" ] && export RINGBATCH_TEST_VIDEO="$PWD/$video"
done

LIMIT=465
verdicts=()
failed=0

# A step gets its own time at most, and no more than is left. Ctrl-C's signal lets pytest print what it has.
step() {
    local title=$1 seconds=$(($2 < LIMIT - SECONDS ? $2 : LIMIT - SECONDS)) began=$SECONDS verdict=ok
    shift 2
    echo "== $title"
    if [ "$seconds" -le 0 ]; then
        verdict="NOT RUN, no time left"
    else
        timeout --signal=INT --kill-after=8 "$seconds" "$@" </dev/null
        case $? in 0) ;; 124 | 137) verdict="OUT OF TIME" ;; *) verdict=FAILED ;; esac
    fi
    [ "$verdict" = ok ] || failed=1
    verdicts+=("$verdict: $title ($((SECONDS - began)) s)")
}

check() {
    local pytest=(python3 -m pytest -q -ra --tb=short --show-capture=stderr -p no:cacheprovider)
    local workers=$(($(nproc) < 6 ? $(nproc) : 6)) rounds=3
    [ -z "${RINGBATCH_REHEARSAL:-}" ] || rounds=1
    step "packages" 20 python3 bench/gpu_kit.py unpack "$packages"
    step "machine" 60 python3 -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU, so nothing was checked.")
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name(), "| torch", torch.__version__, "|", sys.version)'
    if [ "$failed" = 0 ]; then
        step "a video to two models" 60 env CI=1 "${pytest[@]}" -m cuda tests/test_main_job.py
        step "what only a GPU can settle" 90 "${pytest[@]}" --timeout=60 -n "$workers" -m cuda tests/ring/memory
        step "the conversion kernel" 45 "${pytest[@]}" --rounds="$rounds" --benchmark-quiet -m cuda \
            tests/transform/test_cuda_kernel.py bench/test_conversion.py
        step "NVDEC" 45 "${pytest[@]}" --timeout=40 -m cuda tests/cameras/test_nvdec.py
        step "timings" 230 "${pytest[@]}" --rounds="$rounds" --benchmark-quiet bench/test_gpu.py
        step "the other tests, on CUDA" 150 "${pytest[@]}" --timeout=90 -n "$workers" -m cuda \
            --ignore=tests/ring/memory --ignore=tests/test_main_job.py --ignore=tests/transform/test_cuda_kernel.py \
            --ignore=tests/cameras/test_nvdec.py
        step "doctor" 30 python3 -m ringbatch doctor
        step "demo" 30 python3 -m ringbatch demo --device cuda --seconds 2
    fi
    echo "== summary"
    printf '%s\n' "${verdicts[@]}"
    return "$failed"
}

check 2>&1 | tee "$report"
