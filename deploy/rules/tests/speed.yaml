# Tests GpuHardwareSlowdown and GpuStraggler.
# Each ALERTS query matches all firing alerts, so an unexpected alert fails the test.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: GpuHardwareSlowdown fires only if no fault reports the cause
    interval: 1m
    input_series:
      - {series: 'gpu_clock_event_active{instance="a", gpu="0", uuid="g0", reason="hw_slowdown"}', values: 1x20}
      # The power brake.
      - {series: 'gpu_clock_event_active{instance="a", gpu="1", uuid="g1", reason="hw_slowdown"}', values: 1x20}
      - {series: 'gpu_clock_event_active{instance="a", gpu="1", uuid="g1", reason="hw_power_brake"}', values: 1x20}
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="degraded"}', values: 1x20}
      - {series: 'gpu_fault_info{instance="a", gpu="1", uuid="g1", fault="power_brake", severity="degraded", action="check_hardware"}', values: 1x20}
      # Active for one scrape, as during a clock change.
      - {series: 'gpu_clock_event_active{instance="a", gpu="2", uuid="g2", reason="hw_slowdown"}', values: 0 1 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuHardwareSlowdown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 11m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuHardwareSlowdown", severity="warning", uuid="g0"}', value: 1}
          - {labels: '{alertname="GpuDegraded", severity="warning", uuid="g1"}', value: 1}

  - name: GpuStraggler fires only for an unexplained low clock relative to peers
    interval: 1m
    input_series:
      # Peers, on another node.
      - {series: 'gpu_info{instance="b", gpu="0", uuid="p0", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="0", uuid="p0"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="0", uuid="p0"}', values: 0+118800e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="b", gpu="0", uuid="p0", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="0", uuid="p0"}', values: 700x40}
      - {series: 'gpu_info{instance="b", gpu="1", uuid="p1", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="1", uuid="p1"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="1", uuid="p1"}', values: 0+118800e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="b", gpu="1", uuid="p1", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="1", uuid="p1"}', values: 700x40}
      - {series: 'gpu_info{instance="b", gpu="2", uuid="p2", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="2", uuid="p2"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="2", uuid="p2"}', values: 0+118800e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="b", gpu="2", uuid="p2", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="2", uuid="p2"}', values: 700x40}
      - {series: 'gpu_info{instance="b", gpu="3", uuid="p3", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="3", uuid="p3"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="3", uuid="p3"}', values: 0+118800e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="b", gpu="3", uuid="p3", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="3", uuid="p3"}', values: 700x40}
      - {series: 'gpu_info{instance="b", gpu="4", uuid="p4", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="4", uuid="p4"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="4", uuid="p4"}', values: 0+118800e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="b", gpu="4", uuid="p4", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="4", uuid="p4"}', values: 700x40}
      # The straggler.
      - {series: 'gpu_info{instance="a", gpu="0", uuid="g0", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="g0"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="g0"}', values: 0+54000e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="0", uuid="g0", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="0", uuid="g0"}', values: 300x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="0", uuid="g0"}', values: 700x40}
      # Power-capped, at the lowest clock measured on a healthy H100.
      - {series: 'gpu_info{instance="a", gpu="1", uuid="g1", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="g1"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="g1"}', values: 0+67500e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="1", uuid="g1", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="1", uuid="g1"}', values: 698x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="1", uuid="g1"}', values: 700x40}
      # A lower applied clock, so a different peer group.
      - {series: 'gpu_info{instance="a", gpu="2", uuid="g2", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="g2"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="g2"}', values: 0+84600e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="2", uuid="g2", clock="sm"}', values: 1410e6x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="2", uuid="g2"}', values: 700x40}
      # Another model.
      - {series: 'gpu_info{instance="a", gpu="3", uuid="g3", name="L4"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="g3"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="g3"}', values: 0+66000e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="3", uuid="g3", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="3", uuid="g3"}', values: 700x40}
      # Mostly idle.
      - {series: 'gpu_info{instance="a", gpu="4", uuid="g4", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="4", uuid="g4"}', values: 0+6x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="4", uuid="g4"}', values: 0+3600e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="4", uuid="g4", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="4", uuid="g4"}', values: 700x40}
      # Held.
      - {series: 'gpu_info{instance="a", gpu="5", uuid="g5", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="5", uuid="g5"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="5", uuid="g5"}', values: 0+60300e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="5", uuid="g5", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="5", uuid="g5"}', values: 700x40}
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="5", uuid="g5", state="held"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: GpuStraggler, exp_alerts: []}
      - eval_time: 22m
        alertname: GpuStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", uuid: g0, name: H100, applied: "1980000000"}
            exp_annotations:
              summary: GPU 0 on a runs at 45.45% of the clock of its peers.
              runbook: docs/alerts.md#gpustraggler
              runbook_url: docs/alerts.md#gpustraggler
    promql_expr_test:
      - eval_time: 22m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuStraggler", severity="warning", uuid="g0"}', value: 1}

  - name: a peer group requires 3 GPUs, which may have no applied clock
    interval: 1m
    input_series:
      - {series: 'gpu_info{instance="a", gpu="0", uuid="g0", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="g0"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="g0"}', values: 0+54000e6x40}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="g1", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="g1"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="g1"}', values: 0+102000e6x40}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="g2", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="g2"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="g2"}', values: 0+102000e6x40}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="g3", name="L4"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="g3"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="g3"}', values: 0+36000e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="3", uuid="g3", clock="sm"}', values: 1980e6x40}
      - {series: 'gpu_info{instance="a", gpu="4", uuid="g4", name="L4"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="4", uuid="g4"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="4", uuid="g4"}', values: 0+118800e6x40}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="4", uuid="g4", clock="sm"}', values: 1980e6x40}
    promql_expr_test:
      - eval_time: 22m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuStraggler", severity="warning", uuid="g0"}', value: 1}
