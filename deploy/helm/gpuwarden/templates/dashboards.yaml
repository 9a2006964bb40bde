{{- if .Values.dashboards.enabled }}
{{- $dashboards := .Files.Glob "files/dashboards/*.json" }}
{{- if not $dashboards }}{{ fail "files/dashboards/*.json matches no file: copy the chart with its symbolic links dereferenced" }}{{ end }}
{{- range $path, $_ := $dashboards }}
{{- $metadata := dict "root" $ "suffix" (print "-dashboard-" (base $path | trimSuffix ".json")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuwarden.renderMetadata" (merge $metadata (pick $.Values.dashboards "labels" "annotations")) | nindent 2 }}
data:
  {{- /* Grafana's sidecar writes the files of all ConfigMaps to one directory, so the key has a prefix. */}}
  gpuwarden-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
