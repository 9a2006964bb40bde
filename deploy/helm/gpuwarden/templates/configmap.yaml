{{- include "gpuwarden.renderForEachDaemonSet" (list "gpuwarden.renderConfigMaps" .) }}

{{- define "gpuwarden.renderConfigMaps" -}}
{{- $fileName := include "gpuwarden.getConfigFileName" . -}}
{{- $currentName := include "gpuwarden.getConfigMapName" . -}}
{{- $data := dict $fileName (print (include "gpuwarden.renderBaseConfig" .) "\n") -}}
{{- with include "gpuwarden.renderWebConfig" . }}{{ $_ := set $data "web.yaml" (print . "\n") }}{{ end -}}
{{ include "gpuwarden.renderConfigMap" (dict "root" . "name" $currentName "data" $data) }}
{{- /*
Also render the ConfigMaps that pods of an earlier revision still mount, so that fleetCap applies to those
pods.
*/}}
{{- range $name := without (include "gpuwarden.listMountedConfigMaps" . | fromYamlArray) $currentName }}
{{- $previousConfigMap := lookup "v1" "ConfigMap" $.Release.Namespace $name }}
{{- /* lookup returns an empty map if the ConfigMap has been deleted. */}}
{{- if $previousConfigMap }}
---
{{ include "gpuwarden.renderConfigMap" (dict "root" $ "name" $name "data" $previousConfigMap.data) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a dict with root, name and data. fleetCap is not applied to the config file of another enforce.mode. */}}
{{- define "gpuwarden.renderConfigMap" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" .root "name" .name "labels" (dict "app.kubernetes.io/component" "config")) | nindent 2 }}
data:
  {{- if hasKey .data (include "gpuwarden.getConfigFileName" .root) }}
  {{- include "gpuwarden.applyFleetCap" . | nindent 2 }}
  {{- else }}
  {{- toYaml .data | nindent 2 }}
  {{- end }}
{{- end }}
