#!/usr/bin/env bash
# Tests the rules with promtool, and then the alerts on a real Prometheus that scrapes the demo with the minimal
# metric set.
source .ci/lib.sh
source .ci/monitoring/servers.sh
rules_path=deploy/rules/gpuwarden.rules.yaml
test_files=(deploy/rules/tests/*.yaml)

promtool check rules --lint-fatal deploy/rules/*.yaml
python3 .ci/monitoring/check_metric_names.py deploy/rules/*.{yaml,toml} "${test_files[@]}"
promtool test rules "${test_files[@]}"

mapfile -t alerts < <(sed -n 's/^ *- alert: //p' "$rules_path")
for alert in "${alerts[@]}"; do
    grep -qF "labels: '{alertname=\"$alert\"" "${test_files[@]}" || fail_check "no test in deploy/rules/tests expects $alert to fire"
    grep -qF "alertname: $alert, exp_alerts: []" "${test_files[@]}" ||
        fail_check "no test in deploy/rules/tests expects exp_alerts: [] for $alert"
    grep -qx "### $alert" docs/alerts.md || fail_check "docs/alerts.md has no entry for $alert"
    for key in runbook runbook_url; do
        grep -qx " *$key: docs/alerts.md#${alert,,}" "$rules_path" ||
            fail_check "$alert: expected the annotation $key to be docs/alerts.md#${alert,,}"
    done
done
echo "each of ${#alerts[@]} alerts has a firing test, a non-firing test and a runbook entry"

mapfile -t faults < <(grep -ohE 'fault(=|=~|!~)"[a-z_|]+"' "$rules_path" "${test_files[@]}" | cut -d'"' -f2 | tr '|' '\n')
for fault in "${faults[@]}"; do
    grep -q "^| \`$fault\` |" docs/faults.md || fail_check "fault $fault is not listed in docs/faults.md"
done

# Scale durations from minutes to seconds, so that every alert can fire within the test's timeout. The hour of
# GpuAllocatedIdle becomes 20 s.
sed -E 's/\b60m\b/20m/g; s/(\[|for: |offset )([0-9]+)m/\1\2s/g; s/(\[|for: )1h/\160s/g' "$rules_path" >"$TEMP_DIR/rules.yaml"
start_demo --enforce=off --config deploy/rules/minimal-metrics.toml
wait_until 30 fetch_url "http://$DEMO_ADDRESS/readyz"
start_prometheus <<YAML
rule_files: [rules.yaml]
scrape_configs: [{job_name: any-name, static_configs: [{targets: ['$DEMO_ADDRESS']}]}]
YAML

# list_alerts EXPRESSION: prints ALERTNAME/GPU or ALERTNAME/WORKLOAD for each series of the result, sorted and
# deduplicated.
list_alerts() {
    run_query "$1" | jq -r '[.[].metric | "\(.alertname)/\(.gpu // .workload)"] | unique | join(" ")'
}
# No alert is expected for GPUs 0 and 1 (power-capped), 2 (application XID) or 7 (MIG parent). GPU 4 is idle, and
# GPU 6 has a hung job.
expected_alerts="GpuAllocatedIdle/pod notebooks/jupyter GpuClockBelowDefault/3 GpuClockDrift/3 GpuDegraded/5"
expected_alerts+=" GpuJobStalled/job 4206 GpuJobStraggler/5"
are_expected_alerts_firing() {
    [ "$(list_alerts 'last_over_time(ALERTS{alertstate="firing"}[1h])')" = "$expected_alerts" ]
}
wait_until 120 are_expected_alerts_firing
# GpuStraggler is pending for the thermally throttled GPU 5 until GpuDegraded suppresses it.
actual_alerts=$(list_alerts 'last_over_time(ALERTS[1h]) unless last_over_time(ALERTS{alertname="GpuStraggler", gpu="5"}[1h])')
[ "$actual_alerts" = "$expected_alerts" ] ||
    fail_check "pending or firing alerts: expected [$expected_alerts], found [$actual_alerts]"
echo "the demo fires $expected_alerts, and no healthy GPU was ever pending"
fetch_url "http://$DEMO_ADDRESS/metrics" | python3 .ci/monitoring/check_minimal_metrics.py

fetch_url "$PROMETHEUS_URL/api/v1/rules" | jq -e '[.data.groups[].rules[]] | all(.health == "ok")
    and all(.[].alerts[]?.annotations[]; test("<no value>|<error|  ") | not)' >/dev/null ||
    fail_check "/api/v1/rules reports an unhealthy rule, or an annotation with a template error or a missing value"
annotation_text=$(fetch_url "$PROMETHEUS_URL/api/v1/alerts" | jq -r '.data.alerts[] | select(.labels.alertname == "GpuDegraded")
    | .annotations | "\(.summary) \(.description)"')
[ "$annotation_text" = "GPU 5 on $DEMO_ADDRESS is degraded: thermal_slowdown. Action: check_hardware. Affected: pod research/pretrain-5." ] ||
    fail_check "unexpected summary and description of GpuDegraded: $annotation_text"
echo "$annotation_text"

kill "$DEMO_PID"
wait_until 60 has_query_result 'ALERTS{alertname="GpuwardenDown", alertstate="firing"}'
echo "stopping the demo fires GpuwardenDown, regardless of the job name"

# GpuPolicyRefused matches the reason label that the binary exports, so test it against the binary. GPU 7 is
# a MIG parent, which is read-only.
printf '[[enforce.rules]]\nsm = 14100\n' >"$TEMP_DIR/rejected.toml"
wait "$DEMO_PID"
"$GPUWARDEN" --demo --enforce --config "$TEMP_DIR/rejected.toml" --listen "$DEMO_ADDRESS" --log.level error &
rejected_policy_pid=$!
is_policy_refused_firing() {
    [ "$(list_alerts 'ALERTS{alertname="GpuPolicyRefused", alertstate="firing"}')" = \
        "$(echo GpuPolicyRefused/{0..6})" ]
}
wait_until 60 is_policy_refused_firing
echo "an unsupported SM clock fires GpuPolicyRefused on every GPU except the read-only GPU 7"

printf '[[enforce.rules]]\nsm = "default"\n[[enforce.power_caps]]\nat_most = "80%%"\n' >"$TEMP_DIR/capped.toml"
kill "$rejected_policy_pid"
wait "$rejected_policy_pid"
"$GPUWARDEN" --demo --enforce --config "$TEMP_DIR/capped.toml" --listen "$DEMO_ADDRESS" --log.level error &
wait_until 60 has_query_result 'count(max_over_time(gpu_power_limit_applied_watts[15s]) == 560
    and count_over_time(gpu_power_limit_applied_watts[15s]) >= 10) == 8'
actual_alerts=$(list_alerts 'ALERTS{gpu!="5", alertname!~"GpuAllocatedIdle|GpuJobStalled"}')
[ -z "$actual_alerts" ] || fail_check "expected no pending or firing alert under a power cap, found [$actual_alerts]"
echo "with a power cap on all 8 GPUs, only the thermally throttled GPU 5 and the idle and hung workloads have alerts"
