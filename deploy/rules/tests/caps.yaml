# Tests the alerts with power caps and scoped holds.
# Each ALERTS query matches all firing alerts, so an unexpected alert fails the test.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: GpuPowerLimitBelowDefault is suppressed only for a limit equal to the cap
    interval: 1m
    input_series:
      # At the cap.
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="0", uuid="g0"}', values: 560x70}
      - {series: 'gpu_power_limit_target_watts{instance="a", gpu="0", uuid="g0"}', values: 560x70}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="0", uuid="g0"}', values: 700x70}
      - {series: 'gpu_power_cap_watts{instance="a", gpu="0", uuid="g0"}', values: 560x70}
      # Lower than the cap since before gpuwarden started.
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="3", uuid="g3"}', values: 450x70}
      - {series: 'gpu_power_limit_target_watts{instance="a", gpu="3", uuid="g3"}', values: 450x70}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="3", uuid="g3"}', values: 700x70}
      - {series: 'gpu_power_cap_watts{instance="a", gpu="3", uuid="g3"}', values: 560x70}
      # Set below the cap by another process after gpuwarden started.
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="4", uuid="g4"}', values: 450x70}
      - {series: 'gpu_power_limit_target_watts{instance="a", gpu="4", uuid="g4"}', values: 560x70}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="4", uuid="g4"}', values: 700x70}
      - {series: 'gpu_power_cap_watts{instance="a", gpu="4", uuid="g4"}', values: 560x70}
      # The cap expires, and the limit is restored one scrape later.
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="5", uuid="g5"}', values: 560x35 700x34}
      - {series: 'gpu_power_limit_target_watts{instance="a", gpu="5", uuid="g5"}', values: 560x34 700x35}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="5", uuid="g5"}', values: 700x70}
      - {series: 'gpu_power_cap_watts{instance="a", gpu="5", uuid="g5"}', values: 560x34 stale}
      # The cap expires, and the limit is not restored.
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="6", uuid="g6"}', values: 560x70}
      - {series: 'gpu_power_limit_target_watts{instance="a", gpu="6", uuid="g6"}', values: 560x34 700x35}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="6", uuid="g6"}', values: 700x70}
      - {series: 'gpu_power_cap_watts{instance="a", gpu="6", uuid="g6"}', values: 560x34 stale}
    promql_expr_test:
      - eval_time: 36m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuPowerLimitBelowDefault", severity="info", uuid="g3"}', value: 1}
          - {labels: '{alertname="GpuPowerLimitBelowDefault", severity="info", uuid="g4"}', value: 1}
      - eval_time: 66m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuPowerLimitBelowDefault", severity="info", uuid="g3"}', value: 1}
          - {labels: '{alertname="GpuPowerLimitBelowDefault", severity="info", uuid="g4"}', value: 1}
          - {labels: '{alertname="GpuPowerLimitBelowDefault", severity="info", uuid="g6"}', value: 1}

  - name: a hold suppresses alerts only for the settings in its scope
    interval: 1m
    input_series:
      # In scope.
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="0", uuid="g0", state="held"}', values: 1x35}
      - {series: 'gpu_hold_info{instance="a", gpu="0", uuid="g0", owner="job 42", scope="clocks"}', values: 1x35}
      - {series: 'gpu_clock_drifted{instance="a", gpu="0", uuid="g0"}', values: 1x35}
      - {series: 'gpu_clock_drift_info{instance="a", gpu="0", uuid="g0", setting="sm", cause="changed"}', values: 1x35}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="0", uuid="g0", clock="sm"}', values: 1410e6x35}
      - {series: 'gpu_clock_default_hertz{instance="a", gpu="0", uuid="g0", clock="sm"}', values: 1980e6x35}
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="1", uuid="g1", state="held"}', values: 1x35}
      - {series: 'gpu_hold_info{instance="a", gpu="1", uuid="g1", owner="ops", scope="power"}', values: 1x35}
      - {series: 'gpu_clock_drifted{instance="a", gpu="1", uuid="g1"}', values: 1x35}
      - {series: 'gpu_clock_drift_info{instance="a", gpu="1", uuid="g1", setting="power_limit", cause="changed"}', values: 1x35}
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="1", uuid="g1"}', values: 500x35}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="1", uuid="g1"}', values: 700x35}
      # Out of scope.
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="2", uuid="g2", state="held"}', values: 1x35}
      - {series: 'gpu_hold_info{instance="a", gpu="2", uuid="g2", owner="job 42", scope="clocks"}', values: 1x35}
      - {series: 'gpu_clock_drifted{instance="a", gpu="2", uuid="g2"}', values: 1x35}
      - {series: 'gpu_clock_drift_info{instance="a", gpu="2", uuid="g2", setting="power_limit", cause="changed"}', values: 1x35}
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="2", uuid="g2"}', values: 500x35}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="2", uuid="g2"}', values: 700x35}
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="3", uuid="g3", state="held"}', values: 1x35}
      - {series: 'gpu_hold_info{instance="a", gpu="3", uuid="g3", owner="ops", scope="power"}', values: 1x35}
      - {series: 'gpu_clock_drifted{instance="a", gpu="3", uuid="g3"}', values: 1x35}
      - {series: 'gpu_clock_drift_info{instance="a", gpu="3", uuid="g3", setting="sm", cause="changed"}', values: 1x35}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="3", uuid="g3", clock="sm"}', values: 1410e6x35}
      - {series: 'gpu_clock_default_hertz{instance="a", gpu="3", uuid="g3", clock="sm"}', values: 1980e6x35}
      # In the scope of a second hold.
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="4", uuid="g4", state="held"}', values: 1x35}
      - {series: 'gpu_hold_info{instance="a", gpu="4", uuid="g4", owner="job 42", scope="clocks"}', values: 1x35}
      - {series: 'gpu_hold_info{instance="a", gpu="4", uuid="g4", owner="ops", scope="all"}', values: 1x35}
      - {series: 'gpu_clock_drifted{instance="a", gpu="4", uuid="g4"}', values: 1x35}
      - {series: 'gpu_clock_drift_info{instance="a", gpu="4", uuid="g4", setting="power_limit", cause="changed"}', values: 1x35}
      - {series: 'gpu_power_limit_applied_watts{instance="a", gpu="4", uuid="g4"}', values: 500x35}
      - {series: 'gpu_power_limit_default_watts{instance="a", gpu="4", uuid="g4"}', values: 700x35}
    promql_expr_test:
      - eval_time: 31m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuClockDrift", severity="warning", uuid="g2"}', value: 1}
          - {labels: '{alertname="GpuPowerLimitBelowDefault", severity="info", uuid="g2"}', value: 1}
          - {labels: '{alertname="GpuClockDrift", severity="warning", uuid="g3"}', value: 1}
          - {labels: '{alertname="GpuClockBelowDefault", severity="warning", uuid="g3"}', value: 1}
