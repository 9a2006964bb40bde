{{- if include "gpuwarden.watchesPods" . }}
{{- $name := print (include "gpuwarden.getClusterScopedName" .) ".pods" }}
{{- $metadata := dict "name" $name "labels" (include "gpuwarden.renderLabels" (dict "root" .) | fromYaml) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- /* Each pod watches only its own node, but RBAC cannot restrict a permission to a field selector. */}}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "gpuwarden.getServiceAccountName" . | quote }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
