# shellcheck shell=bash disable=SC2154
# Tests the values that most charts have. Requires cluster.sh and the functions in chart.sh.

# check_common_values: requires a node named plain with no GPU, and a GPU node with no pool label.
check_common_values() {
    add_namespace common privileged
    add_node training nvidia.com/gpu.present=true pool=training
    install_release common gpuwarden -f .ci/deploy/common-values.yaml
    assert_pod_nodes "a node must satisfy both affinity and the chart's node affinity" common gpuwarden training
    assert_equal "the overrides do not change the selector" \
        '{"app.kubernetes.io/instance":"gpuwarden","app.kubernetes.io/name":"gpuwarden"}' \
        "$(query_object common daemonset/exporter .spec.selector.matchLabels)"
    assert_equal "every object has fullnameOverride and commonLabels, which service.labels override" "Service network" \
        "$(kubectl -n common create --dry-run=client --validate=false -o json -f <(sed '/^  namespace: /d' "$TEMP_DIR/rendered.yaml") |
            jq -r 'select((.metadata.name | startswith("exporter") | not) or .metadata.labels.owner != "platform")
                | "\(.kind) \(.metadata.labels.owner)"')"
    assert_equal "the pod has commonLabels, the digest, both pull Secrets, the preferred affinity and no runtime class" \
        "platform localhost/gpuwarden@sha256:0123 first second 1 null" \
        "$(query_object common pods '.items[] | [.metadata.labels.owner, (.spec | .containers[0].image[:31], .imagePullSecrets[].name,
            .affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution[].weight, .runtimeClassName)] | map(tostring) | join(" ")')"
    assert_equal "hostNetwork disables the surge pod and the preStop sleep" \
        '[true,"ClusterFirstWithHostNet",null,{"maxSurge":0,"maxUnavailable":1}]' \
        "$(query_object common daemonset/exporter \
            '.spec | [(.template.spec | .hostNetwork, .dnsPolicy, .containers[0].lifecycle), .updateStrategy.rollingUpdate]')"
    assert_equal "the Service has its type, ports and traffic policies" '["NodePort",80,30940,"Local","Local"]' \
        "$(query_object common service/exporter '.spec | [.type, (.ports[] | .port, .nodePort), .internalTrafficPolicy, .externalTrafficPolicy]')"
    run_quietly helm -n common uninstall gpuwarden
    remove_node training
}
