# shellcheck shell=bash disable=SC2154
# Tests rollouts and the canary with the real DaemonSet controller. Requires cluster.sh, pod.sh, the
# functions in chart.sh, and its release gpuwarden in the namespace gpu.

# list_pod_policies: prints SM_CLOCK[/LAST_POWER_CAP] from the ConfigMap of each pod, sorted.
list_pod_policies() {
    local config_map
    reap_pods gpu
    for config_map in $(query_object gpu pods '.items[].spec.volumes[].projected.sources[0].configMap.name // empty | . + " "'); do
        query_object gpu "configmap/$config_map" '.data["config-on.yaml"]' |
            awk '$2 == "sm:" { sm = $3 } $2 == "at_most:" { cap = "/" $3 } END { print sm cap }'
    done | sort | xargs
}

has_policies() {
    [ "$(list_pod_policies)" = "$1" ]
}

# assert_policies DESCRIPTION EXPECTED_POLICIES
assert_policies() {
    (wait_until 60 has_policies "$2") || fail_check "$1: expected [$2], found [$(list_pod_policies)]"
    echo "ok: $1"
}

# is_rollout_complete EXPECTED_POLICIES: marks every pod Ready, as a kubelet would, then succeeds if all
# pods are available and have EXPECTED_POLICIES.
is_rollout_complete() {
    local pod
    for pod in $(kubectl -n gpu get pods -o name); do
        kubectl -n gpu patch "$pod" --subresource status -p '{"status": {"phase": "Running",
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}}'
    done
    has_policies "$1" &&
        [ "$(query_object gpu daemonset/gpuwarden '.status | .numberAvailable == .desiredNumberScheduled')" = true ]
}

# upgrade_release HELM_FLAG...: upgrades the release, reusing its other values.
upgrade_release() {
    run_quietly helm -n gpu upgrade gpuwarden "$TEMP_DIR"/gpuwarden-*.tgz --reuse-values "$@"
}

get_daemonset_generation() {
    query_object gpu daemonset/gpuwarden .metadata.generation
}

# check_rollout: requires two GPU nodes.
check_rollout() {
    local previous_generation expiry_time
    install_release gpu gpuwarden --set 'enforce.mode=on,enforce.rules[0].sm=1410'
    wait_until 60 is_rollout_complete "1410 1410"
    upgrade_release --set 'enforce.rules[0].sm=1200'
    assert_policies "a rule change starts one surge pod" "1200 1410 1410"
    sleep 2
    assert_equal "the rollout stalls while the surge pod is not Ready" "1200 1410 1410" "$(list_pod_policies)"

    previous_generation="$(get_daemonset_generation)" expiry_time="$(date -u -d '1 hour' +%FT%TZ)"
    upgrade_release --set "fleetCap.at_most=80%,fleetCap.until=$expiry_time"
    assert_policies "fleetCap applies to old and new pods during a stalled rollout" "1200/80% 1410/80% 1410/80%"
    assert_equal "fleetCap triggers no rollout" "$previous_generation" "$(get_daemonset_generation)"
    upgrade_release --set fleetCap.at_most=500
    assert_policies "a second fleetCap replaces the first" "1200/500 1410/500 1410/500"
    wait_until 60 is_rollout_complete "1200/500 1200/500"
    echo "ok: the rollout completes when the new pods are Ready"

    upgrade_release --set podLabels.team=gpu
    assert_equal "an unrelated upgrade preserves fleetCap.until and deletes the unmounted ConfigMap" "\"$expiry_time\"" \
        "$(query_object gpu configmaps '.items[].data["config-on.yaml"] // empty' | sed -n 's/^ *until: //p')"
    wait_until 60 is_rollout_complete "1200/500 1200/500"
    upgrade_release --set enforce.mode=dry-run,fleetCap.at_most=300
    assert_equal "a dry-run fleetCap is not applied to an enforcing pod" "500" \
        "$(query_object gpu configmaps '.items[].data["config-on.yaml"] // empty' | sed -n 's/^ *- at_most: //p')"

    install_release gpu gpuwarden --set updateStrategy.rollingUpdate.maxUnavailable=10%
    assert_equal "setting only maxUnavailable sets maxSurge to 0" '{"maxSurge":0,"maxUnavailable":"10%"}' \
        "$(query_object gpu daemonset/gpuwarden .spec.updateStrategy.rollingUpdate)"

    run_quietly kubectl -n gpu delete configmaps --selector app.kubernetes.io/component=config
    upgrade_release --set enforce.mode=dry-run
    assert_equal "an upgrade skips a mounted ConfigMap that has been deleted" 1 \
        "$(query_object gpu configmaps '.items | length')"
}

check_fleet_cap_reloads() {
    local applied_limit_pattern='^gpu_power_limit_applied_watts\{gpu="0".*'
    install_release gpu gpuwarden --set enforce.mode=on
    load_pod_environment gpu gpuwarden
    start_pod_service
    wait_until 20 scrape_matching_series "$applied_limit_pattern 700$"
    upgrade_release --set "fleetCap.at_most=80%,fleetCap.until=$(date -u -d '10 seconds' +%FT%TZ)"
    project_config_volume gpu gpuwarden
    wait_until 10 scrape_matching_series "$applied_limit_pattern 560$"
    wait_until 20 scrape_matching_series "$applied_limit_pattern 700$"
    echo "ok: a running service applies fleetCap until fleetCap.until"
    stop_service
}

# get_comparable_pod_template DAEMONSET: prints the pod template without its instance label, its ConfigMap
# and the gpuwarden/canary match expression.
get_comparable_pod_template() {
    query_object gpu "daemonset/$1" '.spec.template | del(.metadata.labels["app.kubernetes.io/instance"],
        .spec.volumes[0].projected.sources[0], (.. | select(.key? == "gpuwarden/canary")))'
}

# check_canary CANARY_NODE OTHER_NODE
check_canary() {
    local selector
    install_release gpu gpuwarden --set 'compat={dcgm},monitor.enabled=true,monitor.kind=PodMonitor,networkPolicy.enabled=true' \
        --set 'enforce.mode=on,enforce.rules[0].sm=1410,enforce.power_caps[0].at_most=560' \
        --set 'canary.enabled=true,canary.enforce.rules[0].sm=1200'
    wait_until 60 is_rollout_complete "1410/560 1410/560"
    assert_equal "the canary's pod template equals the main pod template" "$(get_comparable_pod_template gpuwarden)" "$(get_comparable_pod_template gpuwarden-canary)"
    assert_equal "the canary's config differs only in the rule under test" "$(get_config_file gpu gpuwarden | sed 's/sm: 1410/sm: 1200/')" \
        "$(get_config_file gpu gpuwarden-canary)"

    kubectl label node "$1" gpuwarden/canary=standby >/dev/null
    assert_policies "a standby node runs both pods" "1200/560 1410/560 1410/560"
    kubectl label node "$1" --overwrite gpuwarden/canary=true >/dev/null
    assert_pod_nodes "the canary pod runs only on the canary node" gpu gpuwarden-canary "$1"
    assert_pod_nodes "the main pod runs only on the other node" gpu gpuwarden "$2"
    for selector in "$(query_object gpu podmonitor/gpuwarden .spec.selector)" "$(query_object gpu networkpolicy/gpuwarden .spec.podSelector)"; do
        selector="$(jq -r '[(.matchLabels | to_entries[] | "\(.key)=\(.value)"),
            (.matchExpressions[] | "\(.key) in (\(.values | join(",")))")] | join(",")' <<<"$selector")"
        [ "$(kubectl -n gpu get pods -l "$selector" -o name | wc -l)" = 2 ] ||
            fail_check "expected selector $selector to match 2 pods"
    done
    echo "ok: the PodMonitor and the NetworkPolicy select both pods"
    kubectl label node "$1" gpuwarden/canary- >/dev/null
    assert_policies "removing the canary label restores the main policy" "1410/560 1410/560"
}
