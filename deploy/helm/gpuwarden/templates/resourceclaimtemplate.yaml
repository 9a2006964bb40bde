{{- if include "gpuwarden.hasResourceClaim" . }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" . "name" (include "gpuwarden.getClaimTemplateName" .)) | nindent 2 }}
spec:
  spec:
    {{- include "gpuwarden.renderClaimSpec" . | nindent 4 }}
{{- if not .Values.nvidia.deviceClassName }}
{{- /*
NVIDIA's classes select either whole GPUs or MIG devices, and a request that matches no device leaves the pod
Pending, so one class selects both. A MIG device without a uuid is a possible placement, which the driver
would create for the claim.
*/}}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ include "gpuwarden.getClusterScopedName" . }}
  labels:
    {{- include "gpuwarden.renderLabels" (dict "root" .) | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "gpu.nvidia.com" &&
          device.attributes["gpu.nvidia.com"].type in ["gpu", "mig"] &&
          has(device.attributes["gpu.nvidia.com"].uuid)
{{- end }}
{{- end }}

{{/* The name ends in a content hash, since the spec of a ResourceClaimTemplate is immutable. */}}
{{- define "gpuwarden.getClaimTemplateName" -}}
{{ include "gpuwarden.getName" . }}-{{ include "gpuwarden.renderClaimSpec" . | sha256sum | trunc 10 }}
{{- end }}

{{- define "gpuwarden.renderClaimSpec" -}}
devices:
  requests:
    - name: gpus
      exactly:
        deviceClassName: {{ .Values.nvidia.deviceClassName | default (include "gpuwarden.getClusterScopedName" .) | quote }}
        allocationMode: All
        {{- /* Grants access to the GPUs without allocating them exclusively. */}}
        adminAccess: true
        {{- /* Otherwise one tainted GPU would keep the pod from reporting on its node. */}}
        tolerations:
          - {operator: Exists, effect: NoSchedule}
          {{- /* Older releases can schedule a pod that tolerates NoExecute and then evict it, in a loop. */}}
          {{- if semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version }}
          - {operator: Exists, effect: NoExecute}
          {{- end }}
{{- end }}
