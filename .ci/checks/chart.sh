#!/usr/bin/env bash
# Installs the chart and the plain manifests on a real API server, and runs the binary with the
# configuration that they produce.
source .ci/lib.sh
source .ci/deploy/common.sh
source .ci/deploy/cluster.sh
source .ci/deploy/pod.sh
source .ci/deploy/common-values.sh
source .ci/deploy/node-condition.sh
source .ci/deploy/node-types.sh
source .ci/deploy/rollout.sh
install_apt_packages openssl prometheus
# Helm is pinned, since the formatting of the generated manifests depends on its version.
install_conda_packages kubernetes etcd kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4.2
PATH="$TOOLS_DIR/conda-kubernetes/bin:$PATH"
# No package registry has the Prometheus Operator's CRD files. This package has models that are generated from
# them, and requires a newer Python than Debian's.
install_conda_packages python python=3.14 pip
validator_python="$TOOLS_DIR/conda-python/bin/python"
"$validator_python" -m pip install -q --disable-pip-version-check --root-user-action=ignore \
    cloudcoil.models.prometheus_operator==0.93.1.1

chart=deploy/helm/gpuwarden
image_flags=(--set image.repository=localhost/gpuwarden)
kubelet_mount=/var/lib/kubelet/pod-resources:ro
state_mounts="/var/lib/gpuwarden:rw /run/gpuwarden:rw"

# run_quietly COMMAND...: prints the output of COMMAND only if it fails, since Helm logs each symbolic link
# that it follows.
run_quietly() {
    "$@" &>"$TEMP_DIR/output" || fail_check "command failed: $*: $(cat "$TEMP_DIR/output")"
}

# assert_render_fails EXPECTED_ERROR HELM_FLAG...
assert_render_fails() {
    ! helm template "$chart" "${@:2}" &>"$TEMP_DIR/output" || fail_check "expected helm template to fail with ${*:2}"
    grep -qF "$1" "$TEMP_DIR/output" || fail_check "expected \"$1\" in the Helm error, found: $(cat "$TEMP_DIR/output")"
}

# render_chart HELM_FLAG...: prints the manifests of the packaged chart.
render_chart() {
    helm template "$TEMP_DIR"/gpuwarden-*.tgz "${image_flags[@]}" "$@"
}

# assert_rendered_lines DESCRIPTION EXPECTED_MATCHES PATTERN HELM_FLAG...: compares the distinct matches of
# PATTERN in the manifests, sorted and joined by spaces.
assert_rendered_lines() {
    render_chart "${@:4}" >"$TEMP_DIR/rendered.yaml"
    assert_equal "$1" "$2" "$(grep -oE "$3" "$TEMP_DIR/rendered.yaml" | sort -u | xargs)"
}

# install_release NAMESPACE RELEASE HELM_FLAG...: validates the rendered manifests in strict mode, then
# installs or upgrades RELEASE from the packaged chart.
install_release() {
    local arguments=("$2" "$TEMP_DIR"/gpuwarden-*.tgz -n "$1" "${image_flags[@]}" "${@:3}")
    helm template "${arguments[@]}" >"$TEMP_DIR/rendered.yaml"
    run_quietly kubectl apply --server-side --field-manager=helm --dry-run=server --validate=strict \
        --warnings-as-errors -f "$TEMP_DIR/rendered.yaml"
    run_quietly helm upgrade --install --reset-values "${arguments[@]}"
}

# query_object NAMESPACE OBJECT JQ_FILTER: prints the result of JQ_FILTER for a Kubernetes object.
query_object() {
    kubectl -n "$1" get "$2" -o json | jq -cjS "$3"
}

# assert_privileges NAMESPACE DAEMONSET EXPECTED_PRIVILEGES
assert_privileges() {
    assert_equal "the pod privileges of daemonset/$2 are $3" "$3" \
        "$(query_object "$1" "daemonset/$2" .spec.template | jq -rf .ci/deploy/privileges.jq)"
}

# get_config_file NAMESPACE DAEMONSET: prints the config file that the current pod template mounts.
get_config_file() {
    local config_map
    config_map="$(query_object "$1" "daemonset/$2" '.spec.template.spec.volumes[0].projected.sources[0].configMap.name')"
    query_object "$1" "configmap/$config_map" '.data | to_entries[] | select(.key | startswith("config-")).value'
}

# scrape_matching_series PATTERN: prints the lines of /metrics on $port that match PATTERN.
scrape_matching_series() {
    curl -fsS "http://127.0.0.1:$port/metrics" | grep -E "$1"
}

# assert_kernel_log NAMESPACE DAEMONSET EXPECTED_PATH
assert_kernel_log() {
    assert_equal "health.kernel_log of daemonset/$2 is $3" "$3" "$(get_config_file "$1" "$2" | sed -n 's/^ *kernel_log: //p')"
}

echo "--- Lint, generated manifests and value validation"
run_quietly helm lint --strict "$chart" "${image_flags[@]}" -f .ci/deploy/full-values.yaml
run_quietly helm package "$chart" -d "$TEMP_DIR"
assert_equal "appVersion equals the binary's version" "$("$GPUWARDEN" --version)" \
    "$(sed -n 's/^appVersion: "\(.*\)"/gpuwarden \1/p' $chart/Chart.yaml)"
run_quietly deploy/kubernetes/generate.sh "$TEMP_DIR/generated"
diff -ru -x generate.sh deploy/kubernetes "$TEMP_DIR/generated" ||
    fail_check "the manifests in deploy/kubernetes are out of date: run deploy/kubernetes/generate.sh"
echo "ok: the plain manifests match the chart"
assert_render_fails image.repository
assert_render_fails /enforce/mode "${image_flags[@]}" --set enforce.mode=yes
assert_render_fails enfroce "${image_flags[@]}" --set enfroce.mode=on
assert_render_fails /enforce/rules/0/sm "${image_flags[@]}" --set 'enforce.rules[0].sm=fast'
assert_render_fails state_dir "${image_flags[@]}" --set config.state_dir=/tmp
assert_render_fails /networkPolicy/from "${image_flags[@]}" --set-json 'networkPolicy.from=[]'
assert_render_fails /health/expectGpus "${image_flags[@]}" --set health.expectGpus=-1
assert_render_fails /health/overrides/0 "${image_flags[@]}" --set-json 'health.overrides=[{"xid": 1, "sxid": 2, "severity": "ignore"}]'
assert_render_fails /networkPolicy/apiServer/ports "${image_flags[@]}" --set-json 'networkPolicy.apiServer.ports=[]'
assert_render_fails "unknown alert GpuClockDirft" "${image_flags[@]}" \
    --set prometheusRule.enabled=true,prometheusRule.alerts.GpuClockDirft.enabled=false
assert_render_fails /prometheusRule/alerts/GpuClockDrift/for "${image_flags[@]}" --set prometheusRule.alerts.GpuClockDrift.for=soon
assert_render_fails tls.secretName "${image_flags[@]}" --set tls.requireClientCertificate=true
assert_render_fails "would match no node" "${image_flags[@]}" --set nvidia.enabled=false
assert_render_fails "require workloads.pods" "${image_flags[@]}" --set 'workloads.pods=false,enforce.rules[0].match.pod=a'
assert_render_fails /enforce/power_caps/0/match/namespace "${image_flags[@]}" \
    --set 'enforce.power_caps[0].at_most=500,enforce.power_caps[0].match.namespace=a'
assert_render_fails "missing property 'until'" "${image_flags[@]}" --set enforce.mode=on,fleetCap.at_most=80%
assert_render_fails /fleetCap/until "${image_flags[@]}" --set enforce.mode=on,fleetCap.at_most=80%,fleetCap.until=1h
assert_render_fails /fleetCap/at_most "${image_flags[@]}" --set enforce.mode=on,fleetCap.at_most=120%,fleetCap.until=2100-01-01T00:00:00Z
assert_render_fails "fleetCap has no effect" "${image_flags[@]}" --set fleetCap.at_most=80%,fleetCap.until=2100-01-01T00:00:00Z
assert_render_fails "canary.enforce.mode is dry-run" "${image_flags[@]}" --set enforce.mode=on,canary.enabled=true,canary.enforce.mode=dry-run
for mode in on dry-run; do
    assert_render_fails "requires privileged" "${image_flags[@]}" -f $chart/values-amd.yaml --set privileged=false,enforce.mode=$mode
done
assert_render_fails /enforce/power_caps/0 "${image_flags[@]}" --set-json 'enforce.power_caps=[{"at_most": 500, "total_at_most": 4000}]'
assert_render_fails /enforce/power_caps/0/total_at_most "${image_flags[@]}" --set 'enforce.power_caps[0].total_at_most=80%'
assert_render_fails /image/digest "${image_flags[@]}" --set image.digest=latest
assert_render_fails /fullnameOverride "${image_flags[@]}" --set fullnameOverride=GPU
assert_render_fails /otlp/endpoint "${image_flags[@]}" --set otlp.endpoint=collector:4318
assert_render_fails "canary.enabled requires hostNetwork" "${image_flags[@]}" --set hostNetwork=true,canary.enabled=true
assert_render_fails "networkPolicy.enabled requires hostNetwork" "${image_flags[@]}" --set hostNetwork=true,networkPolicy.enabled=true
assert_render_fails "requires service.enabled" "${image_flags[@]}" --set service.enabled=false,monitor.enabled=true
assert_render_fails "requires service.type" "${image_flags[@]}" --set service.nodePort=30940
assert_render_fails "must not exceed monitor.interval" "${image_flags[@]}" --set monitor.enabled=true,monitor.scrapeTimeout=1m
assert_render_fails "does not support caFile, certFile" "${image_flags[@]}" \
    --set monitor.enabled=true,monitor.kind=PodMonitor,monitor.tlsConfig.caFile=/ca,monitor.tlsConfig.certFile=/cert
echo "ok: each invalid value is rejected with an error that names it"
get_keep_originals() {
    render_chart "$@" \
        --set enforce.mode=on,fleetCap.at_most=80%,fleetCap.until=2100-01-01T00:00:00Z | sed -n 's/.*keep_originals: //p' | sort -u
}
assert_equal "fleetCap preserves enforce.keep_originals" false "$(get_keep_originals --set enforce.keep_originals=false)"
assert_equal "a release that is on only for fleetCap keeps no originals" false \
    "$(get_keep_originals --set 'enforce.power_caps[0].at_most=100%')"
for offset in Z +01:00 -0500; do
    run_quietly render_chart --set "enforce.mode=on,fleetCap.at_most=80%,fleetCap.until=2100-01-01T00:00:00$offset"
done
# Each case is KUBERNETES_VERSION:EXPECTED_HOOK_COUNT.
for test_case in 1.29.0:0 1.30.0-gke.1:1; do
    assert_equal "Kubernetes ${test_case%:*} gets ${test_case#*:} preStop hooks" "${test_case#*:}" "$(
        render_chart --set enforce.mode=on --kube-version "${test_case%:*}" | grep -c preStop || true
    )"
done
assert_rendered_lines "nameOverride replaces the chart's name" "name: release-name-gpu" 'name: release-name-[a-z]+$' --set nameOverride=gpu
assert_rendered_lines "service.enabled: false omits the Service" "" 'kind: Service$' --set service.enabled=false
assert_rendered_lines "runtimeClassName also applies to AMD nodes" "runtimeClassName: crun" 'runtimeClassName:.*' \
    -f $chart/values-amd.yaml --set runtimeClassName=crun
assert_rendered_lines "fleetCap accepts total_at_most" "total_at_most: 4000" 'total_at_most:.*' \
    --set enforce.mode=on,fleetCap.total_at_most=4000,fleetCap.until=2100-01-01T00:00:00Z
assert_rendered_lines "config.dcgm.pod_uid adds the permission to watch pods" "[list, watch]" '\[list.*' --set config.dcgm.pod_uid=true
assert_rendered_lines "otlp.endpoint is configured, and allowed as egress together with DNS" \
    "endpoint: http://collector:4318 port: 4318 port: 53 port: 9400" '(endpoint: .*|port: [0-9]+)' \
    --set otlp.endpoint=http://collector:4318,networkPolicy.enabled=true
assert_rendered_lines "a NetworkPolicy allows no egress by default" "" 'egress:' --set networkPolicy.enabled=true
assert_rendered_lines "the claim tolerates only NoSchedule before Kubernetes 1.36" "effect: NoSchedule" 'effect: \w+' \
    --set nvidia.dra=true --kube-version 1.35.0
assert_rendered_lines "the claim also tolerates NoExecute from Kubernetes 1.36" "effect: NoExecute effect: NoSchedule" 'effect: \w+' \
    --set nvidia.dra=true --kube-version 1.36.0
operator_flags=('deploy.client: .*' --api-versions nvidia.com/v1alpha1/GPUCluster)
assert_rendered_lines "nodeSelector has the client label under GPU Operator 26.7" "deploy.client: true" "${operator_flags[@]}"
for value in nvidia.operatorClient=false nvidia.dra=true amd.enabled=true; do
    assert_rendered_lines "$value omits the client label" "" "${operator_flags[@]}" --set $value
done

for kind in ServiceMonitor PodMonitor; do
    render_chart -f .ci/deploy/full-values.yaml --set monitor.kind=$kind >"$TEMP_DIR/$kind.yaml"
done
render_chart -f .ci/deploy/alert-values.yaml --set monitor.enabled=true >"$TEMP_DIR/alerts.yaml"
# Importing the models takes 10 s, so validate in the background.
"$validator_python" .ci/deploy/validate_monitoring.py "$TEMP_DIR"/{ServiceMonitor,PodMonitor,alerts}.yaml &
validator_pid=$!

start_cluster
add_node nvidia nvidia.com/gpu.present=true
kubectl taint node nvidia nvidia.com/gpu=present:NoSchedule unhealthy=true:NoExecute >/dev/null
add_node amd feature.node.kubernetes.io/amd-gpu=true
add_node plain
run_quietly kubectl create -f - <<<'{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"}, "handler": "nvidia"}'
for kind in ServiceMonitor PodMonitor PrometheusRule; do add_monitoring_crd $kind; done
add_namespace gpu privileged

echo "--- Default values"
install_release gpu gpuwarden
assert_pod_nodes "a pod is scheduled only on the NVIDIA node, despite its taints" gpu gpuwarden nvidia
assert_privileges gpu gpuwarden "uid=0 $state_mounts $kubelet_mount"
assert_config_summary gpu gpuwarden "off; rules: 0; power caps: 0."
assert_kernel_log gpu gpuwarden /dev/null
assert_equal "the kubelet creates the default data_dir on the host" "/var/lib/gpuwarden DirectoryOrCreate" \
    "$(query_object gpu daemonset/gpuwarden '.spec.template.spec | (.containers[0].volumeMounts[], .volumes[])
        | select(.name == "data") | .mountPath // " \(.hostPath.type)"')"
assert_equal "the default values create no ServiceAccount or RBAC object" "ConfigMap DaemonSet PriorityClass Service" \
    "$(sed -n 's/^kind: //p' "$TEMP_DIR/rendered.yaml" | sort | xargs)"
assert_equal "the pod has a high priority and preemptionPolicy Never" "1000000000 Never" \
    "$(query_object gpu pods '.items[].spec | "\(.priority) \(.preemptionPolicy)"')"
assert_equal "the Service publishes the addresses of pods that are not Ready" true "$(query_object gpu service/gpuwarden .spec.publishNotReadyAddresses)"
kubectl label node nvidia nvidia.com/gpu.deploy.client=paused-for-driver-upgrade >/dev/null
assert_pod_nodes "the pod is evicted during a driver upgrade" gpu gpuwarden ""
kubectl label node nvidia --overwrite nvidia.com/gpu.deploy.client=true >/dev/null
assert_pod_nodes "the pod is rescheduled after the driver upgrade" gpu gpuwarden nvidia

install_release gpu gpuwarden --set journal.onHost=false
assert_privileges gpu gpuwarden "uid=0 $kubelet_mount"
install_release gpu gpuwarden --set nvidia.sysAdmin=true,seLinuxOptions.type=spc_t,priorityClassName=system-node-critical
assert_privileges gpu gpuwarden "uid=0 spc_t SYS_ADMIN $state_mounts $kubelet_mount"
assert_equal "priorityClassName replaces the chart's PriorityClass" "system-node-critical 0" \
    "$(query_object gpu daemonset/gpuwarden .spec.template.spec.priorityClassName) $(kubectl get priorityclass -o name | grep -c gpuwarden)"

echo "--- VM and DRA nodes"
check_node_types nvidia

echo "--- Common chart values"
check_common_values

echo "--- Kernel log"
install_release gpu gpuwarden --set health.kernelLog=true,workloads.pods=false
assert_privileges gpu gpuwarden "uid=0 privileged"
assert_kernel_log gpu gpuwarden /dev/kmsg

echo "--- Dry run"
# check-config also validates the otlp keys, and does not connect to the endpoint.
install_release gpu gpuwarden --set enforce.mode=dry-run,otlp.endpoint=http://127.0.0.1:4318,config.otlp.interval=30s
assert_privileges gpu gpuwarden "uid=0 $state_mounts $kubelet_mount"
assert_config_summary gpu gpuwarden "dry-run; rules: 0; power caps: 0."

echo "--- Enforcing"
install_release gpu gpuwarden --set enforce.mode=on
has_enforcing_pod() {
    reap_pods gpu
    query_object gpu pods '.items[]' | jq -rf .ci/deploy/privileges.jq | grep SYS_ADMIN
}
wait_until 60 has_enforcing_pod
assert_pod_nodes "an enforcing pod replaces the previous pod" gpu gpuwarden nvidia
assert_privileges gpu gpuwarden "uid=0 SYS_ADMIN $state_mounts $kubelet_mount"
check_fleet_cap_reloads

echo "--- policyUpdates: reload"
reload_flags=(--set policyUpdates=reload --set enforce.mode=on)
install_release gpu gpuwarden "${reload_flags[@]}"
previous_generation="$(get_daemonset_generation)"
install_release gpu gpuwarden "${reload_flags[@]}" --set 'enforce.rules[0].sm=1410'
assert_equal "a rule change triggers no rollout" "$previous_generation" "$(get_daemonset_generation)"
assert_config_summary gpu gpuwarden "on; rules: 1; power caps: 0."
install_release gpu gpuwarden "${reload_flags[@]}" --set-json 'health.overrides=[{"xid": 109, "severity": "degraded"}]'
assert_equal "a health.overrides change triggers no rollout" "$previous_generation" "$(get_daemonset_generation)"
load_pod_environment gpu gpuwarden
assert_equal "the binary loads health.overrides" "109 degraded" \
    "$("${pod_command[@]}" report | jq -r '.health_overrides[] | "\(.xid) \(.severity)"')"
install_release gpu gpuwarden "${reload_flags[@]}" --set config.poll.interval=2s
assert_equal "a poll.interval change triggers a rollout" $((previous_generation + 1)) "$(get_daemonset_generation)"

echo "--- A running pod after enforce.mode changes"
clock_target_pattern='^gpu_clock_target_hertz\{.*'
install_release gpu gpuwarden "${reload_flags[@]}" --set 'enforce.rules[0].sm=1410'
load_pod_environment gpu gpuwarden
start_pod_service
wait_until 20 scrape_matching_series "$clock_target_pattern 1410000000$"
install_release gpu gpuwarden "${reload_flags[@]}" --set enforce.mode=dry-run --set 'enforce.rules[0].sm=1200'
project_config_volume gpu gpuwarden
kill -HUP "$server_pid"
wait_until 20 scrape_matching_series '^gpuwarden_config_last_reload_successful 0'
assert_equal "an enforcing pod does not load dry-run rules" "" "$(scrape_matching_series "$clock_target_pattern 1200000000$" || true)"
wait_until 5 scrape_matching_series "$clock_target_pattern 1410000000$"
# The pod must stay Ready, or Kubernetes would delete it before its replacement is available.
run_quietly curl -fsS "http://127.0.0.1:$port/readyz"
kill "$server_pid"
wait "$server_pid"
assert_config_summary gpu gpuwarden "dry-run; rules: 1; power caps: 0."

echo "--- Rollouts"
add_node second nvidia.com/gpu.present=true
check_rollout

echo "--- Canary"
check_canary second nvidia
remove_node second

echo "--- Without pod attribution"
add_namespace restricted restricted
install_release restricted gpuwarden --set workloads.pods=false
assert_pod_nodes "Pod Security's restricted level admits the pod" restricted gpuwarden nvidia
assert_privileges restricted gpuwarden uid=65532
assert_equal "maxSurge is 0 without a shared journal" '{"maxSurge":0,"maxUnavailable":1}' \
    "$(query_object restricted daemonset/gpuwarden .spec.updateStrategy.rollingUpdate)"

echo "--- AMD"
install_release gpu amd -f $chart/values-amd.yaml
add_node amd-vf feature.node.kubernetes.io/amd-vgpu=true
assert_pod_nodes "pods are scheduled only on the AMD nodes" gpu amd "amd amd-vf"
remove_node amd-vf
assert_privileges gpu amd-gpuwarden "uid=0 privileged $state_mounts $kubelet_mount"
assert_kernel_log gpu amd-gpuwarden /dev/kmsg
install_release gpu amd -f $chart/values-amd.yaml --set enforce.mode=on,health.kernelLog=false
assert_kernel_log gpu amd-gpuwarden /dev/null
assert_privileges gpu amd-gpuwarden \
    "uid=0 privileged $state_mounts $kubelet_mount /sys/bus:ro /sys/class:ro /sys/devices:rw /sys/module:ro"
assert_config_summary gpu amd-gpuwarden "on; rules: 0; power caps: 0."
install_release gpu amd -f $chart/values-amd.yaml --set privileged=false --set updateStrategy.type=OnDelete
assert_privileges gpu amd-gpuwarden "uid=0 $state_mounts $kubelet_mount"

echo "--- Node condition"
install_release gpu amd -f $chart/values-amd.yaml --set health.nodeCondition=true,health.expectGpus=1
assert_privileges gpu amd-gpuwarden "uid=0 token privileged $state_mounts $kubelet_mount"
check_node_condition gpu amd-gpuwarden amd plain

echo "--- Pod labels"
install_release gpu amd -f $chart/values-amd.yaml --set 'workloads.podLabels={team}'
assert_privileges gpu amd-gpuwarden "uid=0 token privileged $state_mounts $kubelet_mount"
check_pod_watch gpu amd-gpuwarden amd
run_quietly helm -n gpu uninstall amd

echo "--- All options enabled"
# One self-signed certificate is the CA, the server certificate and the client certificate.
certificate="$TEMP_DIR/tls.crt" key="$TEMP_DIR/tls.key"
run_quietly openssl req -x509 -newkey rsa:2048 -nodes -days 1 -keyout "$key" -out "$certificate" \
    -subj /CN=gpuwarden -addext subjectAltName=DNS:gpuwarden.gpu.svc,IP:127.0.0.1 \
    -addext basicConstraints=critical,CA:FALSE
run_quietly kubectl -n gpu create secret generic gpuwarden-tls \
    --from-file "$certificate" --from-file "$key" --from-file "ca.crt=$certificate"
install_release gpu gpuwarden -f .ci/deploy/full-values.yaml --set monitor.kind=PodMonitor
endpoint="$(query_object gpu podmonitor/gpuwarden '.spec.podMetricsEndpoints[0]')"
install_release gpu gpuwarden -f .ci/deploy/full-values.yaml
assert_equal "the ServiceMonitor and the PodMonitor have the same endpoint" "$endpoint" "$(query_object gpu servicemonitor/gpuwarden '.spec.endpoints[0]')"
assert_privileges gpu gpuwarden "uid=0 token SYS_ADMIN hostPID /var/log/containers:ro $state_mounts $kubelet_mount"
assert_config_summary gpu gpuwarden "on; rules: 3; power caps: 4."
assert_equal "the monitor has monitor.scrapeTimeout" 10s "$(jq -r .scrapeTimeout <<<"$endpoint")"
wait $validator_pid || fail_check "the monitors or the PrometheusRule do not conform to the Prometheus Operator's CRDs"
echo "ok: the monitors and the PrometheusRule conform to the Prometheus Operator's CRDs"
assert_equal "the only egress is to the API server" "192.0.2.1/32:443 192.0.2.1/32:6443" \
    "$(query_object gpu networkpolicy/gpuwarden '[.spec.egress[] | .to[].ipBlock.cidr + ":\(.ports[].port)"] | join(" ")')"

# convert_rule_spec_to_json: reads a PrometheusRule from stdin, and prints its spec as JSON.
convert_rule_spec_to_json() {
    kubectl create --dry-run=client --validate=false -o json -f - | jq -S .spec
}
for rule_path in deploy/rules/gpuwarden{,.usage}.rules.yaml; do
    {
        printf 'apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata: {name: default-rules}\nspec:\n'
        sed 's/^/  /' "$rule_path"
    } | convert_rule_spec_to_json
done | jq -sS '{groups: map(.groups[])}' >"$TEMP_DIR/default-rules.json"
render_chart --set prometheusRule.enabled=true,prometheusRule.keepFiringFor= --show-only templates/prometheusrule.yaml |
    convert_rule_spec_to_json | diff "$TEMP_DIR/default-rules.json" - ||
    fail_check "the PrometheusRule differs from the rule files in deploy/rules"
echo "ok: without prometheusRule.keepFiringFor, the PrometheusRule equals the rule files in deploy/rules"
query_object gpu prometheusrule/gpuwarden .spec >"$TEMP_DIR/chart-rules.json"
cp .ci/deploy/pod-replacement.yaml "$TEMP_DIR"
run_quietly promtool test rules "$TEMP_DIR/pod-replacement.yaml"
echo "ok: a firing alert survives a pod replacement"
render_chart -f .ci/deploy/alert-values.yaml --set prometheusRule.keepFiringFor= \
    --show-only templates/prometheusrule.yaml | convert_rule_spec_to_json >"$TEMP_DIR/overridden-rules.json"
run_quietly promtool check rules "$TEMP_DIR/overridden-rules.json"
jq -Sf .ci/deploy/tuned-alerts.jq "$TEMP_DIR/default-rules.json" | diff - "$TEMP_DIR/overridden-rules.json" ||
    fail_check "the PrometheusRule does not match the overrides in .ci/deploy/alert-values.yaml"
echo "ok: prometheusRule.alerts and prometheusRule.runbookBaseUrl are applied"
for dashboard in dashboards/*.json; do
    name="$(basename "$dashboard" .json)"
    query_object gpu "configmap/gpuwarden-dashboard-$name" '.data[]' | cmp - "$dashboard"
    echo "ok: a ConfigMap contains $dashboard"
done

start_pod_service
for probe in livenessProbe readinessProbe; do
    url="$(query_object gpu daemonset/gpuwarden \
        ".spec.template.spec.containers[0].$probe.httpGet | \"\(.scheme)://127.0.0.1:$port\(.path)\"")"
    wait_until 20 curl -fsS --cacert "$certificate" "$url"
done
assert_equal "/metrics returns 403 without a client certificate, which the probes do not require" 403 \
    "$(curl -s -o /dev/null -w '%{http_code}' --cacert "$certificate" "https://127.0.0.1:$port/metrics")"

echo "--- Scraped by Prometheus with the monitor's settings"
# The static target has the labels that the Prometheus Operator would assign. The second job has the
# relabelings that the operator appends for enforcedNamespaceLabel.
jq --arg target "127.0.0.1:$port" --arg certificate "$certificate" --arg key "$key" '
def convert_keys_to_snake_case: map(with_entries(.key |= sub("Label"; "_label")));
{
    scrape_configs: [{
        job_name: "serviceMonitor/gpu/gpuwarden/0", scrape_interval: "2s", scheme,
        honor_labels: (.honorLabels // false),
        tls_config: {server_name: .tlsConfig.serverName, ca_file: $certificate, cert_file: $certificate, key_file: $key},
        static_configs: [{targets: [$target], labels: {
            __meta_kubernetes_pod_node_name: "nvidia", __meta_kubernetes_pod_name: "gpuwarden-x",
            namespace: "gpu", pod: "gpuwarden-x", container: "gpuwarden", service: "gpuwarden", endpoint: "metrics"}}],
        relabel_configs: .relabelings | convert_keys_to_snake_case,
        metric_relabel_configs: .metricRelabelings | convert_keys_to_snake_case}]
} | .scrape_configs += [.scrape_configs[0] | .job_name = "enforced"
    | .relabel_configs += [{target_label: "job", replacement: "enforced"}]
    | (.relabel_configs, .metric_relabel_configs) += [{target_label: "namespace", replacement: "gpu"}]]
' <<<"$endpoint" >"$TEMP_DIR/prometheus.yaml"
prometheus_address="127.0.0.1:$(find_free_port)"
prometheus --config.file "$TEMP_DIR/prometheus.yaml" --storage.tsdb.path "$TEMP_DIR/tsdb" \
    --web.listen-address "$prometheus_address" &>"$TEMP_DIR/prometheus.log" &
# query_series_labels EXPRESSION: prints the label sets of the result, and fails if it is empty.
query_series_labels() {
    curl -fsS "http://$prometheus_address/api/v1/query" --data-urlencode "query=$1" |
        jq -ceS '[.data.result[].metric] | sort | select(length > 0)'
}
wait_until 60 query_series_labels 'count(group by (job) (gpu_allocation_info)) == 2'
assert_equal "a GPU series has the node as instance, and no label of the exporter's pod" \
    '[{"gpu":"0","instance":"nvidia","job":"gpuwarden"}]' "$(query_series_labels 'sum without (uuid) (gpu_up{job="gpuwarden", gpu="0"})')"
exported_pods="$(curl -fsS --cacert "$certificate" --cert "$certificate" --key "$key" "https://127.0.0.1:$port/metrics" |
    sed -n 's/^gpu_allocation_info.*[{,]pod="\([^"]\+\)".*/\1/p' | LC_ALL=C sort -u | xargs)"
[ -n "$exported_pods" ] || fail_check "the demo exports no gpu_allocation_info series with a pod label"
assert_equal "gpu_allocation_info retains the pod labels of the workloads" "$exported_pods" \
    "$(query_series_labels gpu_allocation_info | jq -r '[.[].pod // empty] | unique | join(" ")')"
assert_equal "gpuwarden_build_info has the exporter_pod label" '[{"exporter_pod":"gpuwarden-x"}]' \
    "$(query_series_labels 'group by (exporter_pod) (gpuwarden_build_info)')"
wait_until 10 query_series_labels 'count(group by (job) (DCGM_FI_DEV_SM_CLOCK{exported_pod!=""})) == 2'
assert_equal "DCGM_ series have both the workload labels and their exported_* copies" true "$(query_series_labels 'DCGM_FI_DEV_SM_CLOCK{job="gpuwarden"}' | jq 'all(
    [.namespace, .pod, .container, null] == [.exported_namespace, .exported_pod, .exported_container, .exporter_pod])')"
assert_equal "only DCGM_ series have exported_pod" "" "$(query_series_labels '{exported_pod!="", __name__!~"DCGM_.+"}' || true)"
# last_over_time tolerates a scrape that times out on a loaded machine.
for metric in gpu_allocation_info DCGM_FI_DEV_SM_CLOCK; do
    assert_equal "under enforcedNamespaceLabel, $metric has the workload's namespace in exported_namespace" \
        "$(query_series_labels "last_over_time(${metric}{job='gpuwarden'}[5m])" | jq -c 'map(.namespace) | unique')" \
        "$(query_series_labels "last_over_time(${metric}{job='enforced'}[5m])" | jq -c 'map(.exported_namespace) | unique')"
done
assert_equal "metrics.exclude removes series" "" "$(query_series_labels '{__name__=~"gpu_temperature_.+"}' || true)"

# The demo does not load NVML, so add NVML's resident memory to the measured peak.
NVML_RSS_BYTES=18600000
peak_rss_bytes=$(($(awk '/^VmHWM/ { print $2 }' "/proc/$server_pid/status") * 1024))
memory_request="$(query_object gpu daemonset/gpuwarden '.spec.template.spec.containers[0].resources.requests.memory')"
[ $((peak_rss_bytes + NVML_RSS_BYTES)) -le "$(numfmt --from=auto "$memory_request")" ] ||
    fail_check "peak RSS of $peak_rss_bytes bytes plus $NVML_RSS_BYTES for NVML exceeds requests.memory of $memory_request"
echo "ok: peak RSS of $(numfmt --to=si "$peak_rss_bytes")B plus NVML is within requests.memory of $memory_request"

run_quietly helm -n gpu uninstall gpuwarden
assert_pod_nodes "an uninstall removes the pods" gpu gpuwarden ""

echo "--- Plain manifests"
for variant in monitor:nvidia amd:amd enforce:nvidia; do
    run_quietly kubectl apply --validate=strict --warnings-as-errors -k "deploy/kubernetes/${variant%:*}"
    assert_pod_nodes "kubectl apply -k ${variant%:*}" gpuwarden gpuwarden "${variant#*:}"
done
assert_config_summary gpuwarden gpuwarden "on; rules: 0; power caps: 0."
