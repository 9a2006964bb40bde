# shellcheck shell=bash
# Functions that start the demo and Prometheus on loopback. Source this file after .ci/lib.sh.
install_apt_packages prometheus curl jq python3

# start_demo [ARGUMENT]...: sets $DEMO_ADDRESS to the listen address, and $DEMO_PID to the process ID.
start_demo() {
    DEMO_ADDRESS="127.0.0.1:$(find_free_port)"
    GPUWARDEN_POLL__INTERVAL=200ms GPUWARDEN_POLL__SLOW_INTERVAL=1s \
        "$GPUWARDEN" --demo --listen "$DEMO_ADDRESS" --log.level error "$@" &
    # shellcheck disable=SC2034 # used by the caller
    DEMO_PID=$!
}

fetch_url() {
    curl --silent --show-error --fail --noproxy '*' --max-time 20 "$@"
}

# start_prometheus <CONFIG: sets $PROMETHEUS_URL to its URL.
start_prometheus() {
    local address
    address="127.0.0.1:$(find_free_port)"
    PROMETHEUS_URL="http://$address"
    {
        echo 'global: {scrape_interval: 1s, evaluation_interval: 1s}'
        cat
    } >"$TEMP_DIR/prometheus.yaml"
    prometheus --config.file="$TEMP_DIR/prometheus.yaml" --storage.tsdb.path="$TEMP_DIR/tsdb" \
        --web.listen-address="$address" --log.level=error &
    wait_until 60 fetch_url "$PROMETHEUS_URL/-/ready"
}

# run_query EXPRESSION: prints the result of an instant query as JSON.
run_query() {
    fetch_url "$PROMETHEUS_URL/api/v1/query" --data-urlencode "query=$1" | jq .data.result
}

# has_query_result EXPRESSION: succeeds if the result is not empty.
has_query_result() {
    run_query "$1" | jq -e 'length > 0' >/dev/null
}
