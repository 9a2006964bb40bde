{{/*
Renders nodeSelector. The GPU Operator waits for a pod to exit before a MIG change or a driver upgrade only if
its nodeSelector has the client label. The release that introduced that label also introduced the GPUCluster
API.
*/}}
{{- define "gpuwarden.renderNodeSelector" -}}
{{- $selector := merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) -}}
{{- $isOperatorClient := .Values.nvidia.operatorClient -}}
{{- if not (kindIs "bool" $isOperatorClient) -}}
  {{- $isOperatorClient = and (.Capabilities.APIVersions.Has "nvidia.com/v1alpha1/GPUCluster") (not .Values.nvidia.dra) (not .Values.amd.enabled) -}}
{{- end -}}
{{- if and .Values.nvidia.enabled $isOperatorClient }}{{ $_ := set $selector "nvidia.com/gpu.deploy.client" "true" }}{{ end -}}
{{- toYaml $selector -}}
{{- end }}

{{/*
Renders the affinity value with the chart's required node affinity. Terms are ORed, so a node satisfies both
only if each of the value's terms is combined with each of the chart's.
*/}}
{{- define "gpuwarden.renderAffinity" -}}
{{- $affinity := .Values.affinity | default dict | deepCopy -}}
{{- $nodeAffinity := $affinity.nodeAffinity | default dict -}}
{{- $userTerms := ($nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- $terms := list -}}
{{- range $chartTerm := include "gpuwarden.renderNodeSelectorTerms" . | fromYamlArray -}}
  {{- range $userTerms -}}
    {{- $terms = append $terms (set (deepCopy .) "matchExpressions" (concat $chartTerm.matchExpressions (.matchExpressions | default list))) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $nodeAffinity "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- set $affinity "nodeAffinity" $nodeAffinity | toYaml -}}
{{- end }}

{{/* Renders nodeSelectorTerms. Terms are ORed, so each one repeats the common match expressions. */}}
{{- define "gpuwarden.renderNodeSelectorTerms" -}}
{{- $labels := dict -}}
{{- $commonExpressions := .Values.nodeExpressions | default list -}}
{{- if .Values.nvidia.enabled -}}
  {{- $labels = merge $labels (.Values.nvidia.nodeLabels | default dict) -}}
  {{- /*
  The GPU Operator sets these label values to evict the driver's clients. A driver upgrade that starts during
  a MIG change appends its value.
  */ -}}
  {{- $pausedValues := list "paused-for-driver-upgrade" "paused-for-mig-change" "paused-for-mig-change_paused-for-driver-upgrade" "false" -}}
  {{- /* The driver manager also writes empty deploy labels for components that a node does not run. */ -}}
  {{- $deployedValues := list "true" "paused-for-driver-upgrade" -}}
  {{- $commonExpressions = append $commonExpressions (dict "key" "nvidia.com/gpu.deploy.client" "operator" "NotIn" "values" $pausedValues) -}}
  {{- /*
  Nodes that assign their GPUs to VMs have no container toolkit. If that is the operator's default workload,
  only the sandbox-validator label is set.
  */ -}}
  {{- $commonExpressions = append $commonExpressions (dict "key" "nvidia.com/gpu.workload.config" "operator" "NotIn" "values" (list "vm-passthrough" "vm-vgpu")) -}}
  {{- $commonExpressions = append $commonExpressions (dict "key" "nvidia.com/gpu.deploy.sandbox-validator" "operator" "NotIn" "values" $deployedValues) -}}
  {{- if .Values.nvidia.dra -}}
    {{- /*
    DRA mode has no client label. The DRA validator also has a resource claim, so it is evicted whenever
    this pod must be.
    */ -}}
    {{- $commonExpressions = append $commonExpressions (dict "key" "nvidia.com/gpu.deploy.dra-validator" "operator" "In" "values" (list "true")) -}}
  {{- else -}}
    {{- $commonExpressions = append $commonExpressions (dict "key" "nvidia.com/gpu.deploy.dra-driver" "operator" "NotIn" "values" $deployedValues) -}}
  {{- end -}}
{{- end -}}
{{- /*
A node labelled standby runs both pods, so that the canary's readiness can be verified before the main pod
is removed.
*/ -}}
{{- if .isCanary -}}
  {{- $commonExpressions = append $commonExpressions (dict "key" "gpuwarden/canary" "operator" "In" "values" (list "standby" "true")) -}}
{{- else if .Values.canary.enabled -}}
  {{- $commonExpressions = append $commonExpressions (dict "key" "gpuwarden/canary" "operator" "NotIn" "values" (list "true")) -}}
{{- end -}}
{{- if .Values.amd.enabled }}{{ $labels = merge $labels (.Values.amd.nodeLabels | default dict) }}{{ end -}}
{{- if not $labels }}{{ fail "the DaemonSet would match no node: set nvidia.enabled or amd.enabled, with at least one entry in its nodeLabels" }}{{ end -}}
{{- $terms := list -}}
{{- range $key, $value := $labels -}}
  {{- $labelExpression := dict "key" $key "operator" "In" "values" (list $value) -}}
  {{- $terms = append $terms (dict "matchExpressions" (prepend $commonExpressions $labelExpression)) -}}
{{- end -}}
{{- toYaml $terms -}}
{{- end }}

{{- define "gpuwarden.renderUpdateStrategy" -}}
type: {{ .Values.updateStrategy.type }}
{{- if eq .Values.updateStrategy.type "RollingUpdate" }}
{{- $rollingUpdate := deepCopy .Values.updateStrategy.rollingUpdate }}
{{- /*
Kubernetes rejects a non-zero maxSurge together with a non-zero maxUnavailable, and values that set only
maxUnavailable inherit the default maxSurge.
*/}}
{{- if not (has (toString ($rollingUpdate.maxUnavailable | default 0)) (list "0" "0%")) }}
  {{- $_ := set $rollingUpdate "maxSurge" 0 }}
{{- else if or .Values.hostNetwork (not (include "gpuwarden.computePrivileges" . | fromYaml).hostJournal) }}
  {{- /*
  With hostNetwork, a surge pod would stay Pending, since the old pod has the port. Without a shared journal
  there is no state to hand over, and overlapping pods would export duplicate GPU series.
  */}}
  {{- $rollingUpdate = dict "maxSurge" 0 "maxUnavailable" $rollingUpdate.maxSurge }}
{{- end }}
rollingUpdate:
  {{- toYaml $rollingUpdate | nindent 2 }}
{{- end }}
{{- end }}

{{/*
The duration of the preStop sleep, or 0. The image has no sleep command, and the kubelet's sleep action
requires Kubernetes 1.30. With hostNetwork, no replacement can start during the sleep.
*/}}
{{- define "gpuwarden.getHandOverSeconds" -}}
{{- $hasPreStopSleep := and (eq (include "gpuwarden.getEnforceMode" .) "on") (not .Values.hostNetwork) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) -}}
{{- $hasPreStopSleep | ternary (int .Values.handOverSeconds) 0 -}}
{{- end }}

{{/* The container's image reference. */}}
{{- define "gpuwarden.getImage" -}}
{{- $image := .Values.image -}}
{{- required "image.repository is required: no public image exists, so build one and push it to your registry" $image.repository -}}
{{- if or $image.tag (not $image.digest) }}:{{ $image.tag | default .Chart.AppVersion }}{{ end -}}
{{- with $image.digest }}@{{ . }}{{ end -}}
{{- end }}

{{/* The pod's runtimeClassName, or an empty string if it has none. */}}
{{- define "gpuwarden.getRuntimeClassName" -}}
{{- if kindIs "string" .Values.runtimeClassName }}{{ .Values.runtimeClassName }}
{{- else if and .Values.nvidia.enabled (not .Values.nvidia.dra) }}{{ .Values.nvidia.runtimeClassName }}
{{- end -}}
{{- end }}

{{/* The host directories that the pod mounts, as a YAML map keyed by volume name. */}}
{{- define "gpuwarden.listHostPaths" -}}
{{- $privileges := include "gpuwarden.computePrivileges" . | fromYaml -}}
{{- if $privileges.hostJournal }}
{{- /* The kubelet creates both directories as root with mode 755, and hostJournal implies uid 0. */}}
data: {hostPath: /var/lib/gpuwarden, mountPath: /var/lib/gpuwarden, isWritable: true, shouldCreate: true}
journal: {hostPath: {{ quote .Values.journal.hostPath }}, mountPath: /run/gpuwarden, isWritable: true, shouldCreate: true}
{{- end }}
{{- if .Values.workloads.pods }}
{{- /* Mount the directory, not the socket, since the kubelet recreates the socket when it restarts. */}}
pod-resources: {hostPath: {{ quote .Values.workloads.podResourcesDir }}, mountPath: /var/lib/kubelet/pod-resources}
{{- end }}
{{- if .Values.workloads.usage }}
container-logs: {hostPath: /var/log/containers, mountPath: /var/log/containers}
{{- end }}
{{- if $privileges.sysfs }}
{{- /* The container runtime may mount /sys read-only. Mounting all of the host's /sys would also expose its cgroups. */}}
{{- range list "bus" "class" "devices" "module" }}
sys-{{ . }}: {hostPath: /sys/{{ . }}, mountPath: /host/sys/{{ . }}, isWritable: {{ eq . "devices" }}}
{{- end }}
{{- end }}
{{- end }}
