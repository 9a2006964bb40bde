# Alerts for gpuwarden. docs/alerts.md is the runbook.
# Every metric that this file uses is listed in minimal-metrics.toml.
# Series are joined on instance and uuid, because the gpu index repeats across vendors.
groups:
  - name: gpuwarden.service
    rules:
      # The gpuwarden scrape targets, regardless of job name. The rule refers to its own series, so that a
      # target stays recorded through an outage of any length, until it is removed.
      - record: instance:gpuwarden:seen
        expr: |
          group by (job, instance) (gpuwarden_build_info or up{job=~".*gpuwarden.*"})
          or
          (group by (job, instance) (last_over_time(instance:gpuwarden:seen[1h])) and on (job, instance) up)

      - alert: GpuwardenDown
        expr: up == 0 and on (job, instance) instance:gpuwarden:seen
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: gpuwarden on {{ $labels.instance }} cannot be scraped.
          runbook: docs/alerts.md#gpuwardendown
          runbook_url: docs/alerts.md#gpuwardendown

      # With poll.exit_after_down the service exits repeatedly, and the kubelet's restart back-off is up to
      # 5 minutes. The second operand keeps the alert active during those gaps.
      - alert: GpuwardenBackendDown
        expr: |
          (gpuwarden_backend_up == 0 unless on (instance) gpuwarden_detached == 1)
          or (
            last_over_time(gpuwarden_backend_up[10m]) == 0 and ignoring (backend) up == 0
            unless on (instance) last_over_time(gpuwarden_detached[10m]) == 1
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: gpuwarden on {{ $labels.instance }} cannot open the {{ $labels.backend }} driver.
          runbook: docs/alerts.md#gpuwardenbackenddown
          runbook_url: docs/alerts.md#gpuwardenbackenddown

      - alert: GpuwardenLeftDetached
        expr: gpuwarden_detached == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: gpuwarden on {{ $labels.instance }} has been detached for an hour and monitors no GPU.
          runbook: docs/alerts.md#gpuwardenleftdetached
          runbook_url: docs/alerts.md#gpuwardenleftdetached

      - alert: GpuwardenRolloutStalled
        expr: gpuwarden_standby == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A new gpuwarden on {{ $labels.instance }} has not taken over from the old one for 15 minutes.
          runbook: docs/alerts.md#gpuwardenrolloutstalled
          runbook_url: docs/alerts.md#gpuwardenrolloutstalled

      # The `for` duration exceeds a rollout's: when the chart's enforce.mode changes, the config file of
      # each old pod is missing until the pod is replaced.
      - alert: GpuwardenBadConfig
        expr: gpuwarden_config_last_reload_successful == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: gpuwarden on {{ $labels.instance }} has rejected its config file.
          runbook: docs/alerts.md#gpuwardenbadconfig
          runbook_url: docs/alerts.md#gpuwardenbadconfig

      - alert: GpuwardenNodeConditionStale
        expr: gpuwarden_node_condition_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: gpuwarden on {{ $labels.instance }} cannot update the Node's GpuUnhealthy condition.
          runbook: docs/alerts.md#gpuwardennodeconditionstale
          runbook_url: docs/alerts.md#gpuwardennodeconditionstale

      - alert: GpuwardenKubeletDown
        expr: gpuwarden_kubelet_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: gpuwarden on {{ $labels.instance }} cannot query the kubelet for GPU allocations.
          runbook: docs/alerts.md#gpuwardenkubeletdown
          runbook_url: docs/alerts.md#gpuwardenkubeletdown

      - alert: GpuwardenPodWatchDown
        expr: gpuwarden_pod_watch_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: gpuwarden on {{ $labels.instance }} cannot watch its node's pods, so new pods have no labels.
          runbook: docs/alerts.md#gpuwardenpodwatchdown
          runbook_url: docs/alerts.md#gpuwardenpodwatchdown

  # Faults and workloads are annotations, not labels, so that an alert's identity does not change with them.
  # Label values are interpolated into queries only with %q, which escapes them.
  - name: gpuwarden.faults
    rules:
      # Each fault, with the rank of its action as the value: 5 (replace) is the most disruptive.
      - record: gpu:fault:action_rank
        expr: |
          5 * gpu_fault_info{action="replace"}
          or 4 * gpu_fault_info{action="check_hardware"}
          or 3 * gpu_fault_info{action="reboot"}
          or 2 * gpu_fault_info{action="reset"}
          or 1 * gpu_fault_info

      # The listed faults can be transient, for example during boot, so they must persist or recur. Any
      # other fault is confirmed immediately, since the node may fail before the next scrape.
      - record: gpu:failed:confirmed
        expr: |
          group without (fault, severity, action) (
            gpu_fault_info{
              severity="failed",
              fault!~"hung|not_answering|missing|link_down|fabric_failed",
              fault!~"thermal_limit_exceeded|initialization_failed|recovery_timed_out"
            }
          )
          or
          group without (state) (
            gpu_health_state{state="failed"} == 1
            and gpu_health_state{state="failed"} offset 2m == 1
            and min_over_time(gpu_health_state{state="failed"}[2m]) == 1
            or
            gpu_health_state{state="failed"} == 1
            and gpu_health_state{state="failed"} offset 15m
            and avg_over_time(gpu_health_state{state="failed"}[15m]) > 0.3
            and changes(gpu_health_state{state="failed"}[15m]) >= 4
          )

      # The last scraped state was "failed", and the series has been absent since.
      - record: gpu:failed:absent
        expr: |
          max_over_time(gpu:failed:confirmed[30m])
          and ignoring (state) last_over_time(gpu_health_state{state="failed"}[30m]) == 1
          unless on (instance, uuid) gpu_health_state{state="failed"}

      # The rule refers to its own series, so that a failure stays recorded for as long as its node or driver is down.
      - record: gpu:failed:unreachable
        expr: |
          (gpu:failed:absent or max_over_time(gpu:failed:unreachable[5m]))
          and on (job, instance) (up == 0 or gpuwarden_backend_up == 0)
          unless on (instance, uuid) gpu_health_state{state="failed"}

      # The first window keeps the alert firing during an intermittent failure. The second makes it outlast
      # GpuwardenDown and GpuwardenBackendDown, which it inhibits in Alertmanager.
      - alert: GpuFailed
        expr: max_over_time(gpu:failed:confirmed[5m]) or gpu:failed:absent or max_over_time(gpu:failed:unreachable[5m])
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $selector := printf "gpu:fault:action_rank{instance=%q, uuid=%q, severity='failed'}" $labels.instance $labels.uuid -}}
            {{ $faults := printf "%s or on () last_over_time(%s[30m])" $selector $selector -}}
            {{ range printf "ALERTS_FOR_STATE{alertname='GpuFailed', instance=%q, uuid=%q}" $labels.instance $labels.uuid | query -}}
            {{ $faults = printf "%s or on () last_over_time(%s[30m] @ %.0f offset -29m)" $faults $selector .Value }}{{ end -}}
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has failed
            {{- range $index, $sample := query $faults | sortByLabel "fault" }}{{ if $index }},{{ else }}:{{ end }} {{ $sample.Labels.fault }}{{ end }}.
            {{- range printf "topk(1, %s)" $faults | query }} Action: {{ .Labels.action }}.{{ end }}
          description: >-
            {{ $gpuMatchers := printf "instance=%q, uuid=%q" $labels.instance $labels.uuid -}}
            {{ $atModifier := "" -}}
            {{ range printf "ALERTS_FOR_STATE{alertname='GpuFailed', %s}" $gpuMatchers | query }}{{ $atModifier = printf "@ %.0f" .Value }}{{ end -}}
            {{ $allocations := printf "last_over_time(gpu_allocation_info{%s}[2m] %s) or on () gpu_allocation_info{%s}" $gpuMatchers $atModifier $gpuMatchers -}}
            {{ $owners := printf "group by (namespace, pod, job_id) (%s) unless on (pod, job_id) vector(1) or group by (container) ((%s) and on (pod, job_id) vector(1))" $allocations $allocations | query -}}
            Affected:
            {{- range $index, $sample := $owners | sortByLabel "container" | sortByLabel "job_id" | sortByLabel "pod" | sortByLabel "namespace" }}{{ if $index }},{{ end }}
            {{- with $sample.Labels }}{{ if .job_id }} job {{ .job_id }}{{ else if .pod }} pod {{ .namespace }}/{{ .pod }}{{ else }} container {{ .container }}{{ end }}{{ end }}
            {{- else }} no known pod or job{{ end }}.
          runbook: docs/alerts.md#gpufailed
          runbook_url: docs/alerts.md#gpufailed

      # A single thermal slowdown stays active for 1 minute, which is less than the `for` duration. The 5m
      # window merges recurring slowdowns. An error that stays active for 15 minutes fires the alert.
      - alert: GpuDegraded
        expr: |
          max without (state) (max_over_time(gpu_health_state{state="degraded"}[5m])) == 1
          unless on (instance, uuid) max_over_time(gpu:failed:confirmed[5m])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $selector := printf "gpu:fault:action_rank{instance=%q, uuid=%q, severity='degraded'}" $labels.instance $labels.uuid -}}
            {{ $faults := printf "%s or on () last_over_time(%s[30m])" $selector $selector -}}
            GPU {{ $labels.gpu }} on {{ $labels.instance }} is degraded
            {{- range $index, $sample := query $faults | sortByLabel "fault" }}{{ if $index }},{{ else }}:{{ end }} {{ $sample.Labels.fault }}{{ end }}.
            {{- range printf "topk(1, %s)" $faults | query }} Action: {{ .Labels.action }}.{{ end }}
          description: >-
            {{ $gpuMatchers := printf "instance=%q, uuid=%q" $labels.instance $labels.uuid -}}
            {{ $atModifier := "" -}}
            {{ range printf "ALERTS_FOR_STATE{alertname='GpuDegraded', %s}" $gpuMatchers | query }}{{ $atModifier = printf "@ %.0f" .Value }}{{ end -}}
            {{ $allocations := printf "last_over_time(gpu_allocation_info{%s}[2m] %s) or on () gpu_allocation_info{%s}" $gpuMatchers $atModifier $gpuMatchers -}}
            {{ $owners := printf "group by (namespace, pod, job_id) (%s) unless on (pod, job_id) vector(1) or group by (container) ((%s) and on (pod, job_id) vector(1))" $allocations $allocations | query -}}
            Affected:
            {{- range $index, $sample := $owners | sortByLabel "container" | sortByLabel "job_id" | sortByLabel "pod" | sortByLabel "namespace" }}{{ if $index }},{{ end }}
            {{- with $sample.Labels }}{{ if .job_id }} job {{ .job_id }}{{ else if .pod }} pod {{ .namespace }}/{{ .pod }}{{ else }} container {{ .container }}{{ end }}{{ end }}
            {{- else }} no known pod or job{{ end }}.
          runbook: docs/alerts.md#gpudegraded
          runbook_url: docs/alerts.md#gpudegraded

      # Excludes runtime-suspended GPUs, and detached nodes and unavailable drivers, which have their own
      # alerts.
      - alert: GpuHealthUnknown
        expr: |
          max without (state) (gpu_health_state{state="unknown"}) == 1
          unless on (instance, uuid) gpu_asleep == 1
          unless on (instance) gpuwarden_detached == 1
          unless on (instance, uuid) (
            gpu_info and on (instance, vendor)
            label_replace(gpuwarden_backend_up == 0, "vendor", "$1", "backend", "(.*)")
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} cannot be read, so its health is unknown.
          runbook: docs/alerts.md#gpuhealthunknown
          runbook_url: docs/alerts.md#gpuhealthunknown

      # A physical NVIDIA GPU without runtime suspend is expected to have an event source. Any other GPU
      # alerts only if a source was up earlier. The alert then refers to itself, so that it keeps firing.
      - alert: GpuFaultsUnwatched
        expr: |
          max without (source) (gpu_fault_source_up) == 0
          and on (instance, uuid) gpu_health_state{state=~"ok|degraded"} == 1
          and on (instance, uuid) (
            (gpu_info{vendor="nvidia", virtualization=~"|none|passthrough"} unless on (instance, uuid) gpu_asleep)
            or max_over_time(gpu_fault_source_up[30m]) == 1
            or ALERTS{alertname="GpuFaultsUnwatched", alertstate="firing"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Neither driver events nor the kernel log are monitored for GPU {{ $labels.gpu }} on {{ $labels.instance }}.
          runbook: docs/alerts.md#gpufaultsunwatched
          runbook_url: docs/alerts.md#gpufaultsunwatched

  - name: gpuwarden.clocks
    rules:
      # A setting of a held GPU is exempt from alerts, unless every hold on the GPU has the other scope.
      - record: gpu:clocks:held
        expr: |
          group without (state) (gpuwarden_enforcement_state{state="held"} == 1)
          unless on (instance, uuid) (gpu_hold_info unless on (instance, uuid) gpu_hold_info{scope!="power"})

      - record: gpu:power_limit:held
        expr: |
          group without (state) (gpuwarden_enforcement_state{state="held"} == 1)
          unless on (instance, uuid) (gpu_hold_info unless on (instance, uuid) gpu_hold_info{scope!="clocks"})

      - alert: GpuClockDrift
        expr: |
          gpu_clock_drifted == 1
          unless on (instance, uuid) (
            gpuwarden_enforcement_state{state="held"} == 1
            unless on (instance, uuid) (gpu_clock_drift_info{setting!="power_limit"} unless on (instance, uuid) gpu:clocks:held)
            unless on (instance, uuid) (gpu_clock_drift_info{setting="power_limit"} unless on (instance, uuid) gpu:power_limit:held)
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A clock setting or the power limit of GPU {{ $labels.gpu }} on {{ $labels.instance }} differs from its target.
          description: >-
            {{ $matchers := printf "instance=%q, uuid=%q" $labels.instance $labels.uuid -}}
            Drifted:
            {{- range $index, $drift := printf "gpu_clock_drift_info{%s}" $matchers | query | sortByLabel "setting" }}
            {{- $setting := $drift.Labels.setting }}{{ $unit := "MHz" }}
            {{- $query := printf "gpu_clock_%%s_hertz{%s, clock=%q} / 1e6" $matchers $setting }}
            {{- if eq $setting "power_limit" }}{{ $unit = "W" }}{{ $query = printf "gpu_power_limit_%%s_watts{%s}" $matchers }}{{ end }}
            {{- if $index }};{{ end }} {{ $setting }}
            {{- range printf $query "applied" | query }} is {{ .Value }} {{ $unit }}{{ end }}
            {{- range printf $query "target" | query }}, target {{ .Value }} {{ $unit }}{{ end }} ({{ $drift.Labels.cause }})
            {{- else }} no setting at present{{ end }}.
          runbook: docs/alerts.md#gpuclockdrift
          runbook_url: docs/alerts.md#gpuclockdrift

      # Detects a clock that was set before gpuwarden started, which is recorded as the original and so is
      # not drift. A target that comes from a rule is intentional, and is excluded.
      - alert: GpuClockBelowDefault
        expr: |
          gpu_clock_applied_hertz < gpu_clock_default_hertz
          unless (
            gpu_clock_applied_hertz == gpu_clock_target_hertz
            and on (instance, uuid, clock) label_replace(gpu_clock_target_info, "clock", "$1", "setting", "(.+)")
          )
          unless on (instance, uuid) gpu:clocks:held
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            The {{ $labels.clock }} clock of GPU {{ $labels.gpu }} on {{ $labels.instance }} is set to {{ $value | humanize }}Hz, below the factory default
            {{- range printf "gpu_clock_default_hertz{instance=%q, uuid=%q, clock=%q}" $labels.instance $labels.uuid $labels.clock | query }} of {{ .Value | humanize }}Hz{{ end }}.
          runbook: docs/alerts.md#gpuclockbelowdefault
          runbook_url: docs/alerts.md#gpuclockbelowdefault

      # Excludes a target that comes from a rule or equals the power cap, but not one below the cap.
      - alert: GpuPowerLimitBelowDefault
        expr: |
          gpu_power_limit_applied_watts < gpu_power_limit_default_watts
          unless (
            gpu_power_limit_applied_watts == gpu_power_limit_target_watts
            and on (instance, uuid) (
              gpu_clock_target_info{setting="power_limit"} or gpu_power_limit_target_watts == gpu_power_cap_watts
            )
          )
          unless on (instance, uuid) gpu:power_limit:held
        for: 30m
        labels:
          severity: info
        annotations:
          summary: >-
            The power limit of GPU {{ $labels.gpu }} on {{ $labels.instance }} is set to {{ $value }} W, below the factory default
            {{- range printf "gpu_power_limit_default_watts{instance=%q, uuid=%q}" $labels.instance $labels.uuid | query }} of {{ .Value }} W{{ end }}.
          runbook: docs/alerts.md#gpupowerlimitbelowdefault
          runbook_url: docs/alerts.md#gpupowerlimitbelowdefault

      # The contested state clears whenever the correction budget refills, so the 15m window covers the
      # gaps.
      - alert: GpuEnforcementContested
        expr: |
          max_over_time(gpuwarden_enforcement_state{state="contested"}[15m]) == 1
          unless on (instance, uuid) gpuwarden_enforcement_state{state="held"} == 1
        labels:
          severity: warning
        annotations:
          summary: Another process repeatedly changes the clocks of GPU {{ $labels.gpu }} on {{ $labels.instance }}, and gpuwarden has backed off.
          description: >-
            {{ $matchers := printf "instance=%q, uuid=%q" $labels.instance $labels.uuid -}}
            Drifted:
            {{- range $index, $drift := printf "gpu_clock_drift_info{%s}" $matchers | query | sortByLabel "setting" }}
            {{- $setting := $drift.Labels.setting }}{{ $unit := "MHz" }}
            {{- $query := printf "gpu_clock_%%s_hertz{%s, clock=%q} / 1e6" $matchers $setting }}
            {{- if eq $setting "power_limit" }}{{ $unit = "W" }}{{ $query = printf "gpu_power_limit_%%s_watts{%s}" $matchers }}{{ end }}
            {{- if $index }};{{ end }} {{ $setting }}
            {{- range printf $query "applied" | query }} is {{ .Value }} {{ $unit }}{{ end }}
            {{- range printf $query "target" | query }}, target {{ .Value }} {{ $unit }}{{ end }} ({{ $drift.Labels.cause }})
            {{- else }} no setting at present{{ end }}.
          runbook: docs/alerts.md#gpuenforcementcontested
          runbook_url: docs/alerts.md#gpuenforcementcontested

      - alert: GpuDriftRecurring
        expr: sum without (cause) (increase(gpuwarden_corrections_total[1h])) >= 3
        labels:
          severity: info
        annotations:
          summary: gpuwarden has corrected the {{ $labels.setting }} setting of GPU {{ $labels.gpu }} on {{ $labels.instance }} about {{ $value | printf "%.0f" }} times in the last hour.
          runbook: docs/alerts.md#gpudriftrecurring
          runbook_url: docs/alerts.md#gpudriftrecurring

      - alert: GpuEnforcementFailed
        expr: gpuwarden_enforcement_state{state="failed"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: gpuwarden cannot enforce its policy on GPU {{ $labels.gpu }} on {{ $labels.instance }}.
          runbook: docs/alerts.md#gpuenforcementfailed
          runbook_url: docs/alerts.md#gpuenforcementfailed

      # The other codes denote GPUs that cannot be written, which no change of the policy would fix.
      - alert: GpuPolicyRefused
        expr: |
          gpuwarden_enforcement_state{state="unsupported"} == 1
          and on (instance, uuid) gpuwarden_enforcement_reason_info{code=~"value_rejected|kubelet_pending"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} has a rule that cannot be applied, so that setting is not enforced.
          runbook: docs/alerts.md#gpupolicyrefused
          runbook_url: docs/alerts.md#gpupolicyrefused

      # The `for` duration exceeds a restart with on_exit = "keep". Held GPUs are included, since a hold
      # does not revert a change.
      - alert: GpuChangeUnattended
        expr: gpu_clock_change_unattended == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} still has a setting that gpuwarden changed, and no enforcer is running to restore it.
          runbook: docs/alerts.md#gpuchangeunattended
          runbook_url: docs/alerts.md#gpuchangeunattended

  # The rules for speed and for workloads share series, so they are evaluated in order in one group.
  - name: gpuwarden.speed
    rules:
      # The health state covers thermal slowdown and the power brake, but not a slowdown with no reported
      # cause.
      - alert: GpuHardwareSlowdown
        expr: |
          max without (reason) (avg_over_time(gpu_clock_event_active{reason="hw_slowdown"}[5m])) > 0.1
          unless on (instance, uuid) max_over_time(gpu_fault_info{fault=~"thermal_slowdown|power_brake"}[5m])
          unless on (instance, uuid) ALERTS{alertname="GpuFailed", alertstate="firing"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Hardware protection slows GPU {{ $labels.gpu }} on {{ $labels.instance }} for {{ $value | humanizePercentage }} of the time, with no reported cause.
          runbook: docs/alerts.md#gpuhardwareslowdown
          runbook_url: docs/alerts.md#gpuhardwareslowdown

      # The mean SM clock during busy time, for GPUs that are over 50% busy. The labels identify the peer group:
      # the model name, and the applied clock, which count_values converts to a label.
      - record: gpu:busy_clock_hertz:mean10m
        expr: |
          rate(gpu_busy_cycles_total[10m]) / (rate(gpu_busy_seconds_total[10m]) > 0.5)
          * on (instance, uuid) group_left (name) group by (instance, uuid, name) (gpu_info)
          * on (instance, uuid) group_left (applied) (
            count_values by (instance, uuid) ("applied", max by (instance, uuid) (gpu_clock_applied_hertz{clock="sm"}))
            or on (instance, uuid) group by (instance, uuid) (gpu_info)
          )

      - record: gpu:busy_clock_hertz:by_power_limit
        expr: |
          gpu:busy_clock_hertz:mean10m * on (instance, uuid) group_left (power_limit) (
            count_values by (instance, uuid) ("power_limit", max by (instance, uuid) (gpu_power_limit_watts))
            or on (instance, uuid) group by (instance, uuid) (gpu_info)
          )

      # Near the power limit, the clock depends on the load: a healthy H100 at 700 W runs at 57 to 77% of its
      # applied clock.
      - record: gpu:power:near_limit
        expr: |
          group by (instance, uuid) (
            quantile_over_time(0.75, gpu_power_watts[10m]) >= 0.8 * gpu_power_limit_watts
            or quantile_over_time(0.75, gpu_module_power_watts[10m]) >= 0.8 * gpu_module_power_limit_watts
          )

      # The alert is suppressed if GpuFailed or GpuDegraded already reports the cause.
      - alert: GpuStraggler
        expr: |
          min without (power_limit) (
            gpu:busy_clock_hertz:by_power_limit / on (name, applied, power_limit) group_left () (
              quantile by (name, applied, power_limit) (0.5, gpu:busy_clock_hertz:by_power_limit)
              and count by (name, applied, power_limit) (gpu:busy_clock_hertz:by_power_limit) >= 3
            ) < 0.8
          )
          unless on (instance, uuid) gpu:power:near_limit
          unless on (instance, uuid) (
            ALERTS{alertname=~"GpuFailed|GpuDegraded", alertstate="firing"}
            and on (instance, uuid) max_over_time(gpu_fault_info{fault=~"thermal_slowdown|power_brake"}[5m])
          )
          unless on (instance, uuid) gpuwarden_enforcement_state{state="held"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} runs at {{ $value | humanizePercentage }} of the clock of its peers.
          runbook: docs/alerts.md#gpustraggler
          runbook_url: docs/alerts.md#gpustraggler

      # Each allocation, with the label workload: "job ID", "pod NAMESPACE/NAME" or "container NAME on INSTANCE".
      # Pods whose names differ only in a numeric suffix, such as the workers of a training job, are one workload.
      - record: gpu:workload:info
        expr: |
          label_replace(gpu_allocation_info{job_id!=""}, "workload", "job $1", "job_id", "(.+)")
          or label_replace(
            label_join(gpu_allocation_info{job_id="", pod!=""}, "workload", "/", "namespace", "pod"),
            "workload", "pod $1", "workload", "(.+?)(?:-[0-9]+)?"
          )
          or label_replace(
            label_join(gpu_allocation_info{job_id="", pod=""}, "workload", " on ", "container", "instance"),
            "workload", "container $1", "workload", "(.+)"
          )

      # The workload of each GPU that has exactly one allocation.
      - record: gpu:workload:sole
        expr: |
          group by (instance, uuid, namespace, workload) (gpu:workload:info)
          and on (instance, uuid) count by (instance, uuid) (gpu:workload:info) == 1

      - record: gpu:busy_clock_hertz:by_workload
        expr: |
          max without (applied) (gpu:busy_clock_hertz:by_power_limit)
          * on (instance, uuid) group_left (namespace, workload) gpu:workload:sole

      # The busy clock over the upper median of the workload's GPUs of that model. Unlike the interpolated median,
      # that is a healthy GPU's clock even if half of them are slow, as in a job with two GPUs or two nodes.
      - record: gpu:busy_clock:workload_ratio
        expr: |
          max without (power_limit) (gpu:busy_clock_hertz:by_workload)
          / on (name, workload) group_left () min by (name, workload) (
            gpu:busy_clock_hertz:by_workload
            >= on (name, workload) group_left () quantile by (name, workload) (0.5, gpu:busy_clock_hertz:by_workload)
          )

      # Two measures of load, which are no higher on a slow GPU than on peers that do the same work. One is tensor
      # work, with a floor that hides noise near 0. The other is power times clock: peers that wait for a GPU at
      # 80% of their clock work for 80% of the time, and so draw at least 80% of its power.
      - record: gpu:load:by_workload
        expr: |
          label_replace(
            sgn(gpu:busy_clock_hertz:by_workload)
            * on (instance, uuid) group_left () max by (instance, uuid) (clamp_min(rate(gpu_tensor_peak_seconds_total[10m]), 0.02)),
            "measure", "tensor", "", ""
          )
          or label_replace(
            gpu:busy_clock_hertz:by_workload
            * on (instance, uuid) group_left () max by (instance, uuid) (avg_over_time(gpu_power_watts[10m])),
            "measure", "power", "", ""
          )

      # Excludes a healthy GPU that is at its power limit because its load is higher than that of its peers with the
      # same limit. The load is compared with that of the GPUs that are not slow.
      - record: gpu:workload_straggler:clock_ratio
        expr: |
          gpu:busy_clock:workload_ratio <= 0.9
          unless on (instance, uuid) (
            gpu:load:by_workload > on (name, workload, power_limit, measure) group_left ()
            1.05 * quantile by (name, workload, power_limit, measure) (
              0.5, gpu:load:by_workload and on (instance, uuid) gpu:busy_clock:workload_ratio >= 1
            )
            and on (instance, uuid) gpu:power:near_limit
          )

      - alert: GpuJobStraggler
        expr: gpu:workload_straggler:clock_ratio
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} runs at {{ $value | humanizePercentage }} of the clock of the other GPUs of {{ $labels.workload }}.
          runbook: docs/alerts.md#gpujobstraggler
          runbook_url: docs/alerts.md#gpujobstraggler

      # The parts of its allocated time in which each GPU of a workload is stalled, busy and working. The
      # counters of a workload outlast it, so they are joined with the current allocation.
      - record: gpu:workload_stalled:ratio3m
        expr: |
          sum by (instance, gpu, uuid, namespace) (
            rate(gpu_workload_stalled_seconds_total[3m]) / (rate(gpu_workload_allocated_seconds_total[3m]) > 0)
            and on (instance, uuid, namespace, pod, container, job_id) gpu_allocation_info
          )
          * on (instance, uuid) group_left (workload) gpu:workload:sole

      - record: gpu:workload_busy:ratio3m
        expr: |
          sum by (instance, gpu, uuid, namespace) (
            rate(gpu_workload_busy_seconds_total[3m]) / (rate(gpu_workload_allocated_seconds_total[3m]) > 0)
            and on (instance, uuid, namespace, pod, container, job_id) gpu_allocation_info
          )
          * on (instance, uuid) group_left (workload) gpu:workload:sole

      # A GPU with no profiling counters has no stalled time.
      - record: gpu:workload_working:ratio3m
        expr: gpu:workload_busy:ratio3m - gpu:workload_stalled:ratio3m or gpu:workload_busy:ratio3m

      # The rank that the others wait for is often idle, so no GPU may be working and one must be stalled.
      # The window and the pending period add up to five minutes.
      - alert: GpuJobStalled
        expr: |
          count by (namespace, workload) (gpu:workload_stalled:ratio3m > 0.95)
          unless on (workload) gpu:workload_working:ratio3m > 0.05
          unless on (namespace) namespace:stall_alert:exempt
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.workload }} has stalled on {{ $value }} of its GPUs, and none is working.'
          description: >-
            {{ with printf "topk(4, gpu:workload_stalled:ratio3m{workload=%q} <= 0.95)" $labels.workload | query -}}
            Not stalled, and so the likely cause:
            {{- range $index, $gpu := . }}{{ if $index }},{{ end }} GPU {{ $gpu.Labels.gpu }} on {{ $gpu.Labels.instance }}{{ end }}.
            {{- else }}No GPU differs from the others.{{ end }}
          runbook: docs/alerts.md#gpujobstalled
          runbook_url: docs/alerts.md#gpujobstalled

      # The allocation must be an hour old, and the 10m window tolerates failed scrapes at that time. A GPU that
      # has failed has its own alert.
      - alert: GpuAllocatedIdle
        expr: |
          count by (namespace, workload) (group by (instance, uuid, namespace, workload) (
            gpu:workload:info
            and ignoring (workload) last_over_time(gpu_allocation_info[10m] offset 60m)
            and on (instance, uuid, namespace, pod, container, job_id)
            rate(gpu_workload_busy_seconds_total[60m]) / rate(gpu_workload_allocated_seconds_total[60m]) < 0.01
            unless on (instance, uuid) gpu_health_state{state="failed"} == 1
          ))
          unless on (namespace) namespace:idle_alert:exempt
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.workload }} has left {{ $value }} of its GPUs idle for an hour.'
          runbook: docs/alerts.md#gpuallocatedidle
          runbook_url: docs/alerts.md#gpuallocatedidle
