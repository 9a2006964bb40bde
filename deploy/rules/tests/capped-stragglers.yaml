# Tests GpuStraggler on GPUs at their power limit. Cycles per minute are 60 times the clock in Hz.
# Each ALERTS query matches all firing alerts, so an unexpected alert fails the test.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: a clock reduced by a power limit does not fire GpuStraggler
    interval: 1m
    input_series:
      - {series: 'gpu_info{instance="a", gpu="0", uuid="g0", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="g0"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="g0"}', values: 0+114000e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="0", uuid="g0"}', values: 698x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="0", uuid="g0"}', values: 700x40}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="g1", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="g1"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="g1"}', values: 0+114000e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="1", uuid="g1"}', values: 698x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="1", uuid="g1"}', values: 700x40}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="g2", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="g2"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="g2"}', values: 0+114000e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="2", uuid="g2"}', values: 698x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="2", uuid="g2"}', values: 700x40}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="g3", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="g3"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="g3"}', values: 0+114000e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="3", uuid="g3"}', values: 698x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="3", uuid="g3"}', values: 700x40}
      # Capped, with a bursty load whose mean power is well below the cap.
      - {series: 'gpu_info{instance="a", gpu="4", uuid="g4", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="4", uuid="g4"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="4", uuid="g4"}', values: 0+54000e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="4", uuid="g4"}', values: 260x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="4", uuid="g4"}', values: 350x40}
      # Capped for the first 15 minutes.
      - {series: 'gpu_info{instance="a", gpu="5", uuid="g5", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="5", uuid="g5"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="5", uuid="g5"}', values: 0+54000e6x15 924000e6+114000e6x24}
      - {series: 'gpu_power_watts{instance="a", gpu="5", uuid="g5"}', values: 348x15 698x24}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="5", uuid="g5"}', values: 350x15 700x24}
      # Throttled by the power limit of its Grace module.
      - {series: 'gpu_info{instance="a", gpu="6", uuid="g6", name="H100"}', values: 1x40}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="6", uuid="g6"}', values: 0+60x40}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="6", uuid="g6"}', values: 0+72000e6x40}
      - {series: 'gpu_power_watts{instance="a", gpu="6", uuid="g6"}', values: 500x40}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="6", uuid="g6"}', values: 700x40}
      - {series: 'gpu_module_power_watts{instance="a", gpu="6", uuid="g6"}', values: 990x40}
      - {series: 'gpu_module_power_limit_watts{instance="a", gpu="6", uuid="g6"}', values: 1000x40}
    promql_expr_test:
      - eval_time: 40m
        expr: last_over_time(ALERTS{alertstate="firing"}[40m])
        exp_samples: []
