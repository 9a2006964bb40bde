#!/usr/bin/env bash
# Pushes the demo's metrics with OTLP, and compares what the receiver stores with what Prometheus 3 scrapes. Debian
# builds Prometheus without its OTLP receiver, so the receiver is VictoriaMetrics, set to Prometheus's naming rules.
source .ci/lib.sh
source .ci/monitoring/servers.sh
source .ci/monitoring/prometheus3.sh

receiver_directory="$TOOLS_DIR/victoria-metrics"
# The variables override the function's download and output directories.
[ -d "$receiver_directory" ] ||
    TEMP_DIR="$TEMP_DIR/download" PROMETHEUS_3_DIR="$receiver_directory" unpack_unstable_packages victoria-metrics

receiver_address="127.0.0.1:$(find_free_port)"
"$receiver_directory/usr/bin/victoria-metrics" -httpListenAddr="$receiver_address" -loggerLevel=ERROR \
    -storageDataPath="$TEMP_DIR/receiver" -opentelemetry.usePrometheusNaming -search.latencyOffset=0s \
    -search.disableCache &
wait_until 60 fetch_url "http://$receiver_address/health"

# query_receiver EXPRESSION: prints the result of an instant query as JSON.
query_receiver() {
    fetch_url "http://$receiver_address/internal/force_flush"
    # Without a step, VictoriaMetrics also drops a series that has missed a few samples, with no staleness marker.
    fetch_url "http://$receiver_address/api/v1/query" -d step=5m --data-urlencode "query=$1" | jq .data.result
}

# has_pushed_result EXPRESSION: succeeds if the result is not empty.
has_pushed_result() {
    query_receiver "$1" | jq -e 'length > 0' >/dev/null
}

# format_series JQ_FILTER <RESULT: prints one sorted line for each distinct output of JQ_FILTER. The labels that
# identify the target or the OTLP resource and scope are removed first.
format_series() {
    jq --compact-output --sort-keys ".[]
        | select(.metric.__name__ | test(\"^(up|scrape_.*)$\") | not)
        | del(.metric | .job, .instance, .host_name, .service_name, .service_instance_id, .service_version)
        | del(.metric | .scope_name, .scope_version)
        | $1" | sort -u
}

# diff_series JOB SELECTOR JQ_FILTER: fails if the scraped and pushed series of JOB differ, or if there are none.
diff_series() {
    run_query "{job='$1', $2}" | format_series "$3" >"$TEMP_DIR/scraped"
    query_receiver "{service_name='$1', $2}" | format_series "$3" >"$TEMP_DIR/pushed"
    diff "$TEMP_DIR/scraped" "$TEMP_DIR/pushed" >"$TEMP_DIR/difference" && [ -s "$TEMP_DIR/scraped" ]
}

# assert_same_series DESCRIPTION JOB SELECTOR JQ_FILTER: retries, since a scrape and a push are not simultaneous.
assert_same_series() {
    if ! (wait_until 30 diff_series "${@:2}"); then
        grep -m 10 '^<' "$TEMP_DIR/difference" >&2 || true
        grep -m 10 '^>' "$TEMP_DIR/difference" >&2 || true
        fail_check "$1: $(wc -l <"$TEMP_DIR/scraped") are scraped (<) and $(wc -l <"$TEMP_DIR/pushed") are pushed (>)"
    fi
    echo "ok: $1 ($(wc -l <"$TEMP_DIR/pushed"))"
}

export GPUWARDEN_OTLP__ENDPOINT="http://$receiver_address/opentelemetry" GPUWARDEN_OTLP__INTERVAL=1s
export GPUWARDEN_COMPAT=dcgm
printf '[enforce]\nmode = "dry-run"\n[[enforce.rules]]\nsm = 1410\n' >"$TEMP_DIR/complete.toml"
OTEL_SERVICE_NAME=complete start_demo --config "$TEMP_DIR/complete.toml"
complete_address=$DEMO_ADDRESS complete_pid=$DEMO_PID
cat >"$TEMP_DIR/filtered.toml" <<'TOML'
[metrics]
include = ["gpu_up", "DCGM_FI_DEV_FB_*"]
exclude = ["DCGM_FI_DEV_FB_FREE"]
TOML
OTEL_SERVICE_NAME=filtered OTEL_EXPORTER_OTLP_COMPRESSION=gzip start_demo --config "$TEMP_DIR/filtered.toml"
# A scrape that times out makes every series stale, and on a busy machine the complete one can exceed 1 s.
start_prometheus <<YAML
scrape_configs:
- {job_name: complete, scrape_interval: 3s, scrape_timeout: 3s, static_configs: [{targets: ['$complete_address']}]}
- {job_name: filtered, static_configs: [{targets: ['$DEMO_ADDRESS']}]}
YAML
wait_until 30 has_query_result 'count(up == 1) == 2 and on () gpuwarden_otlp_up == 1'

assert_same_series "metric names" complete "" .metric.__name__
assert_same_series "label sets" complete "" .metric
constant_gauges="__name__=~'DCGM_FI_DEV_FB_USED|gpu_memory_used_bytes|gpu_power_limit_watts'"
assert_same_series "gauge values" complete "$constant_gauges" '[.metric, (.value[1] | tonumber)]'
assert_same_series "counter values" complete "__name__='gpu_xid_errors_total'" '[.metric, (.value[1] | tonumber)]'

assert_same_series "label sets with a filter and gzip" filtered "" .metric
pushed_names="$(query_receiver '{service_name="filtered"}' | format_series .metric.__name__ | xargs)"
[ "$pushed_names" = "$(echo DCGM_FI_DEV_FB_{RESERVED,TOTAL,USED,USED_PERCENT} gpu_up)" ] ||
    fail_check "unexpected metrics passed the filter: $pushed_names"

# Turning enforcement off ends all series of the first family, and only some of the second. Without a staleness
# marker, a query would return them for five more minutes.
ending_selectors=('gpu_clock_target_info{service_name="complete"}'
    'gpuwarden_enforcement_state{service_name="complete", state="in_policy"}')
for selector in "${ending_selectors[@]}"; do wait_until 15 has_pushed_result "$selector"; done
printf '[enforce]\nmode = "off"\n' >"$TEMP_DIR/complete.toml"
kill -HUP "$complete_pid"
for selector in "${ending_selectors[@]}"; do wait_until 15 has_pushed_result "absent($selector)"; done
has_pushed_result 'gpuwarden_enforcement_state{service_name="complete"}' ||
    fail_check "the series of gpuwarden_enforcement_state that have not ended are stale"
echo "ok: a series that ends is stale at once"
