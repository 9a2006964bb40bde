{{/*
Takes a list of a template name and the root context. Renders the template for the main DaemonSet, and again
for the canary with canary.enforce overriding enforce, so that the two differ only in the policy.
*/}}
{{- define "gpuwarden.renderForEachDaemonSet" -}}
{{- $templateName := first . -}}
{{- $root := last . -}}
{{ include $templateName $root }}
{{- if $root.Values.canary.enabled }}
  {{- if $root.Values.hostNetwork }}
    {{- fail "canary.enabled requires hostNetwork: false, since a node's two pods cannot share the port" }}
  {{- end }}
  {{- $values := deepCopy $root.Values }}
  {{- range $key, $value := $values.canary.enforce }}{{ $_ := set $values.enforce $key $value }}{{ end }}
  {{- $canaryContext := dict "isCanary" true "Values" $values "Release" $root.Release "Chart" $root.Chart "Capabilities" $root.Capabilities }}
  {{- if and (eq (include "gpuwarden.getEnforceMode" $root) "on") (ne (include "gpuwarden.getEnforceMode" $canaryContext) "on") }}
    {{- fail (printf "canary.enforce.mode is %s, but must be on when enforce.mode is on; otherwise power caps are not enforced on canary nodes" (include "gpuwarden.getEnforceMode" $canaryContext)) }}
  {{- end }}
---
{{ include $templateName $canaryContext }}
{{- end }}
{{- end }}
