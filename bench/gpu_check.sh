#!/usr/bin/env bash
# Checks and times ringbatch on a GPU within 8 minutes, the most telling steps first, and writes one report.
# Usage: bench/gpu_check.sh [REPORT [ROUNDS]]. It builds the C modules in place, and installs nothing.
# On an offline machine it needs gpu_kit/: see docs/gpu.md.
set -uo pipefail
report=$(realpath "${1:-gpu_report.txt}")
rounds=${2:-3}
cd "$(dirname "$0")/.."
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
# Many processes start, and the packages may be read-only and have no bytecode.
unset PYTHONDONTWRITEBYTECODE
export PYTHONUNBUFFERED=1 PYTHONPYCACHEPREFIX=$packages/bytecode PYTHONPATH="$PWD:$packages${PYTHONPATH:+:$PYTHONPATH}"
for video in gpu_kit/video/*; do
    [ -f "$video" ] && export RINGBATCH_TEST_VIDEO="$PWD/$video"
done

# The rehearsal is slower than any GPU.
LIMIT=465 SLOWER=1
[ -z "${RINGBATCH_REHEARSAL:-}" ] || LIMIT=1800 SLOWER=4 rounds=1
verdicts=()
failed=0

# A step gets its own time at most, and no more than is left. Ctrl-C's signal lets pytest print what it has.
step() {
    local title=$1 seconds=$(($2 * SLOWER < LIMIT - SECONDS ? $2 * SLOWER : LIMIT - SECONDS)) began=$SECONDS verdict=ok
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
    local pytest=(python3 -m pytest -q -ra --tb=short --show-capture=stderr --disable-warnings -p no:cacheprovider)
    local workers=$(($(nproc) < 12 ? $(nproc) : 12))
    step "packages" 20 python3 bench/gpu_kit.py unpack "$packages"
    step "C modules" 60 bash -c 'python3 setup.py -q build_ext --inplace --build-temp "$0" --build-lib "$0/built" &&
        python3 -c "from ringbatch.runtime.compiled import MISSING; assert not MISSING, MISSING"' "$packages"
    step "machine" 60 python3 -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU, so nothing was checked.")
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name(), "| torch", torch.__version__, "|", sys.version)'
    if [ "$failed" = 0 ]; then
        step "tests" 150 env CI=1 "${pytest[@]}" --timeout=100 -n "$workers" --maxprocesses "$workers" -m cuda
        step "timings" 400 "${pytest[@]}" --rounds="$rounds" --benchmark-quiet bench/test_gpu.py
        step "doctor" 30 python3 -m ringbatch doctor
        step "demo" 30 python3 -m ringbatch demo --device cuda --seconds 2
    fi
    echo "== summary"
    printf '%s\n' "${verdicts[@]}"
    return "$failed"
}

check 2>&1 | tee "$report"
