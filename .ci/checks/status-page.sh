#!/usr/bin/env bash
# Lints and type-checks the status page, then tests the page that the binary serves in Chromium.
# With UPDATE_SCREENSHOT=1 it also regenerates docs/status-page.png, after the demo has collected
# SCREENSHOT_MINUTES (default 14) of history.
source .ci/lib.sh
install_apt_packages chromium curl fonts-dejavu-core python3
install_nodejs
npm ci --prefix .ci/page --ignore-scripts --no-audit --no-fund --loglevel=error
PATH="$PWD/.ci/page/node_modules/.bin:$PATH"

lint_flags=(--error-on-warnings --config-path=.ci/page/lint.json)
biome ci "${lint_flags[@]}" .ci/page/*.js
# The page's scripts share one global scope, so unused variables are detected on their concatenation.
biome ci "${lint_flags[@]}" --skip=correctness/noUnusedVariables src/http/page/*.{js,ts,css}
cat src/http/page/*.js >"$TEMP_DIR/joined.js"
biome lint "${lint_flags[@]}" --only=correctness/noUnusedVariables "$TEMP_DIR/joined.js"
tsc --project .ci/page

# start_demo NAME FLAG...: starts the binary, waits until it reports drift, workloads, a stall and
# history, and exports its URL as $NAME.
start_demo() {
    local name=$1 address
    shift
    address="127.0.0.1:$(find_free_port)"
    GPUWARDEN_STATE_DIR="$TEMP_DIR/$name" GPUWARDEN_POLL__SLOW_INTERVAL=2s GPUWARDEN_HEALTH__KERNEL_LOG=/dev/null \
        "$GPUWARDEN" "$@" --listen "$address" 2>"$TEMP_DIR/$name.log" &
    wait_until 30 has_drift_and_workloads "$address"
    wait_until 30 has_stall "$address"
    wait_until 30 has_history "$address"
    export "$name=http://$address/"
}

has_drift_and_workloads() {
    curl -fsS "http://$1/metrics" >"$TEMP_DIR/metrics" &&
        grep -q '^gpu_clock_drift_info{.*gpu="3"' "$TEMP_DIR/metrics" &&
        grep -q '^gpu_workload_utilization_ratio{.*gpu="0"' "$TEMP_DIR/metrics"
}

has_stall() {
    curl -fsS "http://$1/api/v1/gpus" >"$TEMP_DIR/gpus" && grep -q '"stalled":true' "$TEMP_DIR/gpus"
}

has_history() {
    curl -fsS "http://$1/api/v1/history" | python3 -c '
import json, sys
gpus = json.load(sys.stdin)["gpus"]
sys.exit(not gpus or not all(len(gpu["points"]) > 1 for gpu in gpus))'
}

start_demo DEMO_URL --demo
start_demo LARGE_DRY_RUN_URL --demo=80 --enforce=dry-run
CHROMIUM="$(command -v chromium)"
export CHROMIUM
node --test --test-concurrency=1 --test-reporter=spec .ci/page/*.test.js

if [ -n "${UPDATE_SCREENSHOT:-}" ]; then
    install_apt_packages pngquant
    node .ci/page/screenshot.js "$TEMP_DIR/page.png" "${SCREENSHOT_MINUTES:-14}"
    pngquant --force --nofs --output docs/status-page.png "$TEMP_DIR/page.png"
fi
