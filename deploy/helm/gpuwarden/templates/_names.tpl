{{- define "gpuwarden.getName" -}}
{{- $chartName := .Values.nameOverride | default "gpuwarden" -}}
{{- $name := contains $chartName .Release.Name | ternary .Release.Name (print .Release.Name "-" $chartName) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* The name of a DaemonSet and of its Service. */}}
{{- define "gpuwarden.getDaemonSetName" -}}
{{- if .isCanary }}{{ include "gpuwarden.getName" . | trunc 56 | trimSuffix "-" }}-canary
{{- else }}{{ include "gpuwarden.getName" . }}
{{- end -}}
{{- end }}

{{/* The name of cluster-scoped objects, and of objects outside the release namespace. */}}
{{- define "gpuwarden.getClusterScopedName" -}}
{{ include "gpuwarden.getName" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* The pod's priorityClassName, or an empty string if it has none. */}}
{{- define "gpuwarden.getPriorityClassName" -}}
{{- if .Values.priorityClassName }}{{ .Values.priorityClassName }}
{{- else if .Values.priorityClass.create }}{{ include "gpuwarden.getClusterScopedName" . }}
{{- end -}}
{{- end }}

{{/* The pod's serviceAccountName, or an empty string if it requires none. */}}
{{- define "gpuwarden.getServiceAccountName" -}}
{{- if .Values.serviceAccountName }}{{ .Values.serviceAccountName }}
{{- else if include "gpuwarden.usesApiServer" . }}{{ include "gpuwarden.getName" . }}
{{- end -}}
{{- end }}

{{/*
Renders the labels of an object. Takes a dict with root, and optionally labels, which override commonLabels.
Neither they nor nameOverride change the two labels that selectors use, since selectors are immutable.
*/}}
{{- define "gpuwarden.renderLabels" -}}
{{- $selectorLabels := dict "app.kubernetes.io/name" "gpuwarden" "app.kubernetes.io/instance" .root.Release.Name -}}
{{- merge $selectorLabels (.labels | default dict) (.root.Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{/*
The pod labels of one DaemonSet. Selectors are immutable, so the canary is distinguished by its value of
app.kubernetes.io/instance, not by an additional label.
*/}}
{{- define "gpuwarden.renderPodLabels" -}}
app.kubernetes.io/name: gpuwarden
app.kubernetes.io/instance: {{ print .Release.Name (.isCanary | default false | ternary "-canary" "") | quote }}
{{- end }}

{{/* A label selector for the pods of both DaemonSets. */}}
{{- define "gpuwarden.renderAllPodsSelector" -}}
{{- if .Values.canary.enabled -}}
matchLabels:
  app.kubernetes.io/name: gpuwarden
matchExpressions:
  - key: app.kubernetes.io/instance
    operator: In
    values: {{ list .Release.Name (print .Release.Name "-canary") | toJson }}
{{- else -}}
matchLabels:
  {{- include "gpuwarden.renderPodLabels" . | nindent 2 }}
{{- end -}}
{{- end }}

{{/* Renders object metadata. Takes a dict with root, and optionally name, suffix, labels and annotations. */}}
{{- define "gpuwarden.renderMetadata" -}}
name: {{ .name | default (include "gpuwarden.getName" .root) }}{{ .suffix | default "" }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "gpuwarden.renderLabels" . | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
