# The values that most charts have, set as for a migration from dcgm-exporter's chart.
nameOverride: ignored
fullnameOverride: exporter
# The first label must not replace the selector label.
commonLabels: {app.kubernetes.io/name: other, owner: platform}
image:
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullSecrets: [second]
imagePullSecrets: [{name: first}]
runtimeClassName: ""
hostNetwork: true
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: pool, operator: In, values: [training]}]
        - matchFields: [{key: metadata.name, operator: In, values: [plain]}]
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        preference:
          matchExpressions: [{key: pool, operator: Exists}]
service: {type: NodePort, port: 80, nodePort: 30940, internalTrafficPolicy: Local, labels: {owner: network}}
# These create the optional objects, which must also have commonLabels.
enforce: {mode: "on"}
health: {nodeCondition: true}
workloads: {hami: true}
monitor: {enabled: true}
prometheusRule: {enabled: true}
