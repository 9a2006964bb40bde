# shellcheck shell=bash disable=SC2154
# Tests health.nodeCondition and workloads.podLabels: runs the binary with a fake AMD GPU and a pod-bound
# service account token. Requires cluster.sh, pod.sh and the functions in chart.sh.

# get_pod_name NAMESPACE SERVICE_ACCOUNT NODE
get_pod_name() {
    reap_pods "$1"
    kubectl -n "$1" get pods --field-selector "spec.serviceAccountName=$2,spec.nodeName=$3" -o json |
        jq -er '.items[0].metadata.name'
}

# write_kubeconfig FILE TOKEN
write_kubeconfig() {
    kubectl config view --flatten -o json | jq --arg token "$2" '.users[0].user = {$token}' >"$1"
}

# query_condition JQ_FILTER: prints the result of JQ_FILTER for the GpuUnhealthy condition of $node.
query_condition() {
    query_object default "node/$node" ".status.conditions[] | select(.type == \"GpuUnhealthy\") | $1"
}

has_condition() {
    [ "$(query_condition '"\(.status) \(.reason)"')" = "$1" ]
}

# assert_condition DESCRIPTION "STATUS REASON"
assert_condition() {
    (wait_until 10 has_condition "$2") ||
        fail_check "$1: expected [$2], found $(query_condition .). Service log: $(cat "$TEMP_DIR/serve.log")"
    echo "ok: $1"
}

# list_node_events: prints the type and reason of each Event of $node, selected as `kubectl describe node`
# does.
list_node_events() {
    kubectl get events -n default --field-selector "involvedObject.uid=$node,source=gpuwarden" -o json |
        jq -er '.items | sort_by(.metadata.resourceVersion | tonumber) | map("\(.type) \(.reason)") | join(", ")'
}

has_events() {
    [ "$(list_node_events)" = "$1" ]
}

# is_patch_denied EXPECTED_ERROR NODE PATCH: uses curl, since kubectl first sends a GET for the Node, which
# the service account has no permission for.
is_patch_denied() {
    curl -sS --cacert "$TEMP_DIR/cluster/apiserver.crt" -H "Authorization: Bearer $token" -X PATCH \
        -H 'Content-Type: application/strategic-merge-patch+json' -d "$3" \
        "$api_url/api/v1/nodes/$2/status?dryRun=All" | grep -F "$1" >/dev/null
}

stop_service() {
    kill "$server_pid"
    wait "$server_pid" || fail_check "the service exited with status $? on SIGTERM: $(cat "$TEMP_DIR/serve.log")"
}

# load_api_client_environment NAMESPACE DAEMONSET NODE: sets $token to a token that is bound to the pod, and
# $pod_command to a command that uses it. Creates the command's files in $fixture_directory.
load_api_client_environment() {
    local node="$3" device_directory="$fixture_directory/sys/class/drm/card0/device"
    mkdir -p "$device_directory"
    printf 'DRIVER=amdgpu\nPCI_ID=1002:74A1\nPCI_SLOT_NAME=0000:05:00.0\n' >"$device_directory/uevent"
    echo 0 >"$device_directory/gpu_busy_percent"
    echo 206141652992 >"$device_directory/mem_info_vram_total"
    : >"$fixture_directory/kmsg"

    wait_until 30 get_pod_name "$1" "$2" "$node"
    token="$(kubectl -n "$1" create token "$2" --bound-object-kind Pod --bound-object-name "$(get_pod_name "$1" "$2" "$node")")"
    write_kubeconfig "$fixture_directory/kubeconfig" "$token"

    load_pod_environment "$1" "$2"
    echo "$token" >"$fixture_directory/token"
    cp "$TEMP_DIR/cluster/apiserver.crt" "$fixture_directory/ca.crt"
    # Omit --demo, which disables the Node condition. env -i clears the variables of any cluster that hosts
    # this check.
    pod_command=(env -i "${pod_variables[@]}" NODE_NAME="$node" GPUWARDEN_HEALTH__CREDENTIALS_DIR="$fixture_directory"
        KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT="${api_url##*:}"
        GPUWARDEN_SYSFS="$fixture_directory/sys" GPUWARDEN_STATE_DIR="$fixture_directory/state" GPUWARDEN_HEALTH__KERNEL_LOG="$fixture_directory/kmsg"
        GPUWARDEN_NVIDIA__LIBRARY="$fixture_directory/none" GPUWARDEN_WORKLOADS__KUBELET_SOCKET="$fixture_directory/none"
        GPUWARDEN_DATA_DIR="$fixture_directory/none" GPUWARDEN_WORKLOADS__CONTAINER_LOGS="$fixture_directory/none" GPUWARDEN_POLL__INTERVAL=200ms "$GPUWARDEN")
}

# list_permissions: prints the verbs and resources that $token is authorized for.
list_permissions() {
    kubectl --kubeconfig "$fixture_directory/kubeconfig" create --validate=false -o json -f - \
        <<<'{"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview", "spec": {"namespace": "default"}}' |
        jq -r '[.status.resourceRules[] | "\(.verbs[]) \(.resources[])" | select(contains("self") | not)] | sort | join(", ")'
}

# check_pod_watch NAMESPACE DAEMONSET NODE
check_pod_watch() {
    local fixture_directory="$TEMP_DIR/pod-watch" token
    load_api_client_environment "$@"
    assert_equal "the service account may only list and watch pods" "list pods, watch pods" "$(list_permissions)"
    start_pod_service
    wait_until 10 scrape_matching_series '^gpuwarden_pod_watch_up 1'
    echo "ok: the binary lists its node's pods with the service account's token"
    stop_service
}

# check_node_condition NAMESPACE DAEMONSET NODE OTHER_NODE
check_node_condition() {
    local node="$3" fixture_directory="$TEMP_DIR/condition" token patch
    local initial_status transition_time heartbeat_time
    load_api_client_environment "$@"
    assert_equal "the service account has exactly two permissions" "create events, patch nodes/status" "$(list_permissions)"

    run_quietly kubectl patch node "$node" --subresource status \
        -p '{"status": {"conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}]}}'
    initial_status="$(query_object default "node/$node" .status)"
    wait_until 10 is_patch_denied "only the Node that its pod runs on" "$4" '{"status": {"conditions": [{"type": "GpuUnhealthy", "status": "True"}]}}'
    for patch in '{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}' '{"status": {"conditions": null}}' \
        '{"status": {"capacity": {"cpu": "2"}}}' '{"metadata": {"labels": {"new": "label"}}}'; do
        is_patch_denied "only the condition GpuUnhealthy" "$node" "$patch" ||
            fail_check "the admission policy did not deny this patch of node/$node: $patch"
    done
    echo "ok: the admission policy restricts the pod to the GpuUnhealthy condition of its own Node"

    start_pod_service
    assert_condition "a healthy node's condition is False" "False GpusHealthy"
    wait_until 10 scrape_matching_series '^gpuwarden_node_condition_up 1'
    assert_equal "a healthy node has no Event" "" "$(list_node_events)"

    transition_time="$(query_condition .lastTransitionTime)"
    # Condition timestamps have a resolution of 1 s.
    sleep 1
    echo '4,1,1,-;amdgpu 0000:05:00.0: amdgpu: GPU reset(1) failed' >>"$fixture_directory/kmsg"
    assert_condition "a fault sets the condition to True with reason ResetFailed" "True ResetFailed"
    [[ "$(query_condition .lastTransitionTime)" > "$transition_time" ]] ||
        fail_check "lastTransitionTime did not advance from $transition_time"
    wait_until 10 has_events "Warning ResetFailed"

    transition_time="$(query_condition .lastTransitionTime)"
    heartbeat_time="$(query_condition .lastHeartbeatTime)"
    stop_service
    # Truncate the kernel log, so that the fault can be loaded only from the journal.
    : >"$fixture_directory/kmsg"
    sleep 1
    start_pod_service
    wait_until 10 scrape_matching_series '^gpuwarden_node_condition_up 1'
    [[ "$(query_condition .lastHeartbeatTime)" > "$heartbeat_time" ]] ||
        fail_check "lastHeartbeatTime did not advance from $heartbeat_time after the restart"
    assert_equal "a restart preserves the condition and its lastTransitionTime" "True $transition_time" \
        "$(query_condition '"\(.status) \(.lastTransitionTime)"')"
    assert_equal "the fault has one Event" "Warning ResetFailed" "$(list_node_events)"

    kill -STOP "$api_server_pid"
    run_quietly "${pod_command[@]}" health --clear
    wait_until 5 scrape_matching_series '^gpu_health_state\{.*state="ok".* 1$'
    sleep 0.5
    run_quietly curl -fsS --max-time 1 "http://127.0.0.1:$port/metrics"
    kill -CONT "$api_server_pid"
    echo "ok: the metrics are updated while the API server is suspended"
    assert_condition "the condition is cleared after the API server resumes" "False GpusHealthy"
    wait_until 10 has_events "Warning ResetFailed, Normal GpusHealthy"
    assert_equal "the other Node status fields are unchanged" "$initial_status" \
        "$(query_object default "node/$node" '.status | del(.conditions[] | select(.type == "GpuUnhealthy"))')"
    stop_service

    # A port that is bound and not listening refuses every connection.
    python3 -c 'import signal, socket; s = socket.socket(); s.bind(("127.0.0.1", 0))
print(s.getsockname()[1], flush=True); signal.pause()' >"$fixture_directory/closed-port" &
    wait_until 10 test -s "$fixture_directory/closed-port"
    pod_command=("${pod_command[@]/#KUBERNETES_SERVICE_PORT=*/KUBERNETES_SERVICE_PORT=$(cat "$fixture_directory/closed-port")}")
    start_pod_service
    wait_until 10 scrape_matching_series '^gpuwarden_node_condition_up 0'
    run_quietly curl -fsS "http://127.0.0.1:$port/readyz"
    assert_equal "gpu_up is 1 while the API server is unreachable" 1 "$(scrape_matching_series '^gpu_up\{' | cut -d' ' -f2)"
    stop_service
}
