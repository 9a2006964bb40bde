# shellcheck shell=bash
# Simulates a kubelet: runs the binary with a pod's config volume and environment variables.

# project_config_volume NAMESPACE DAEMONSET: writes the current contents of the pod's projected volume to
# $TEMP_DIR/pod.
project_config_volume() {
    local config_directory="$TEMP_DIR/pod" pod_spec source key
    rm -rf "$config_directory" && mkdir "$config_directory"
    pod_spec="$(kubectl -n "$1" get daemonset "$2" -o json | jq .spec.template.spec)"
    for source in $(jq -r '.volumes[].projected.sources[]? | to_entries[] | "\(.key)/\(.value.name)"' <<<"$pod_spec"); do
        kubectl -n "$1" get "$source" -o json |
            jq 'if .kind == "Secret" then .data | map_values(@base64d) else .data end' >"$TEMP_DIR/files.json"
        for key in $(jq -r 'keys[]' "$TEMP_DIR/files.json"); do
            jq -j --arg key "$key" '.[$key]' "$TEMP_DIR/files.json" | sed "s|/etc/gpuwarden|$config_directory|" >"$config_directory/$key"
        done
    done
}

# load_pod_environment NAMESPACE DAEMONSET: sets $pod_variables to the container's environment, and
# $pod_command to a command that runs the binary with it and with simulated GPUs.
load_pod_environment() {
    local config_directory="$TEMP_DIR/pod" variables
    project_config_volume "$@"
    mapfile -t variables < <(kubectl -n "$1" get daemonset "$2" -o json |
        jq -r '.spec.template.spec.containers[0].env[] | select(.value) | "\(.name)=\(.value)"')
    pod_variables=("${variables[@]/\/etc\/gpuwarden/$config_directory}")
    pod_command=(env "${pod_variables[@]}" "$GPUWARDEN" --demo)
}

# assert_config_summary NAMESPACE DAEMONSET EXPECTED_SUMMARY
assert_config_summary() {
    load_pod_environment "$1" "$2"
    "${pod_command[@]}" check-config >"$TEMP_DIR/check-config.out" ||
        fail_check "check-config failed for daemonset/$2: $(cat "$TEMP_DIR/check-config.out")"
    assert_equal "check-config of daemonset/$2 reports: $3" "$3" "$(sed -n '1s/.*Enforcement is //p' "$TEMP_DIR/check-config.out")"
}

# start_pod_service: runs $pod_command in the background, and sets $port and $server_pid.
start_pod_service() {
    port="$(find_free_port)"
    "${pod_command[@]}" --listen "127.0.0.1:$port" 2>"$TEMP_DIR/serve.log" &
    # shellcheck disable=SC2034
    server_pid=$!
}
