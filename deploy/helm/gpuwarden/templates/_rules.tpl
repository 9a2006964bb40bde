{{/*
Renders the bundled rules with the overrides in prometheusRule. The files are parsed as data, so Helm does not
evaluate their Prometheus templates.
*/}}
{{- define "gpuwarden.renderAlertRules" -}}
{{- $bundledGroups := list -}}
{{- range $path := list "files/gpuwarden.rules.yaml" "files/gpuwarden.usage.rules.yaml" -}}
  {{- $ruleFile := $.Files.Get $path | required (print $path " is missing: copy the chart with its symbolic links dereferenced") | fromYaml -}}
  {{- with $ruleFile.Error }}{{ fail (printf "cannot parse %s: %s" $path .) }}{{ end -}}
  {{- $bundledGroups = concat $bundledGroups $ruleFile.groups -}}
{{- end -}}
{{- $overridesByAlert := .Values.prometheusRule.alerts | default dict -}}
{{- $runbookBaseUrl := .Values.prometheusRule.runbookBaseUrl | default "" | trimSuffix "/" -}}
{{- $alertNames := list -}}
{{- $groups := list -}}
{{- range $group := $bundledGroups -}}
  {{- $rules := list -}}
  {{- range $rule := $group.rules -}}
    {{- $override := dict -}}
    {{- if $rule.alert -}}
      {{- $alertNames = append $alertNames $rule.alert -}}
      {{- $override = get $overridesByAlert $rule.alert | default dict -}}
      {{- $runbookUrl := dig "annotations" "runbook_url" "" $rule -}}
      {{- if and $runbookBaseUrl (hasPrefix "docs/" $runbookUrl) -}}
        {{- $_ := set $rule.annotations "runbook_url" (print $runbookBaseUrl (trimPrefix "docs" $runbookUrl)) -}}
      {{- end -}}
    {{- end -}}
    {{- if dig "enabled" true $override -}}
      {{- $rules = append $rules (mergeOverwrite $rule (omit $override "enabled" | deepCopy)) -}}
    {{- end -}}
  {{- end -}}
  {{- if $rules }}{{ $groups = append $groups (set $group "rules" $rules) }}{{ end -}}
{{- end -}}
{{- range $name, $_ := $overridesByAlert -}}
  {{- if not (has $name $alertNames) -}}
    {{- fail (printf "prometheusRule.alerts: unknown alert %s. Valid names: %s" $name ($alertNames | uniq | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
{{- dict "groups" $groups | toYaml -}}
{{- end }}
