{{- if .Values.prometheusRule.enabled }}
{{- $spec := include "gpuwarden.renderAlertRules" . | fromYaml }}
{{- /*
When a pod is replaced, its last scrape fails and marks the GPU series stale until the new pod is scraped. An
evaluation in that gap would resolve an alert and restart its `for` timer. Gpuwarden* alerts describe one pod.
*/}}
{{- with $duration := .Values.prometheusRule.keepFiringFor }}
{{- range $spec.groups }}
  {{- range .rules }}
    {{- if and .for (not .keep_firing_for) (not (hasPrefix "Gpuwarden" .alert)) }}{{ $_ := set . "keep_firing_for" $duration }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
