#!/usr/bin/env bash
# Tests deploy/alertmanager/alertmanager.yaml on a real Alertmanager, which receives the alerts of a real Prometheus
# that evaluates the rules on simulated incidents.
source .ci/lib.sh
source .ci/monitoring/servers.sh
source .ci/monitoring/prometheus3.sh
# The unpacked Alertmanager reads its default templates from a fixed path, which the installed package provides.
install_apt_packages prometheus-alertmanager
config_path=deploy/alertmanager/alertmanager.yaml

amtool check-config "$config_path"
prometheus-alertmanager --version | sed -n 1p
amtool config routes test --config.file="$config_path" --verify.receivers=discard alertname=GpuDriftRecurring severity=info
amtool config routes test --config.file="$config_path" --verify.receivers=discard alertname=GpuAllocatedIdle severity=info

# Scale durations from minutes to seconds, so that the incidents end within the test's timeout.
sed -E 's/(\[|for: |offset )([0-9]+)m/\1\2s/g; s/(\[|for: )1h/\160s/g' deploy/rules/gpuwarden.rules.yaml \
    >"$TEMP_DIR/rules.yaml"
sed -E "s/(group_wait|group_interval): [0-9]+m/\1: 3s/; s|/etc/alertmanager/|$TEMP_DIR/|" "$config_path" \
    >"$TEMP_DIR/alertmanager.yaml"
simulator_port=$(find_free_port)
echo "http://127.0.0.1:$simulator_port/" | tee "$TEMP_DIR/pager-url" >"$TEMP_DIR/tickets-url"

alertmanager_address="127.0.0.1:$(find_free_port)"
# An empty cluster address disables the gossip listener.
prometheus-alertmanager --config.file="$TEMP_DIR/alertmanager.yaml" --storage.path="$TEMP_DIR/alertmanager" \
    --web.listen-address="$alertmanager_address" --cluster.listen-address= --log.level=error &
wait_until 60 fetch_url "http://$alertmanager_address/-/ready"
start_prometheus <<YAML
rule_files: [rules.yaml]
alerting: {alertmanagers: [{static_configs: [{targets: ['$alertmanager_address']}]}]}
scrape_configs:
  - job_name: gpuwarden
    static_configs: [{targets: [failed-gpu, failed-switch, no-driver, unreachable, drifted, rank-0, rank-1]}]
    relabel_configs:
      - {source_labels: [__address__], target_label: instance}
      - {source_labels: [instance], target_label: __metrics_path__, replacement: '/\$1'}
      - {target_label: __address__, replacement: '127.0.0.1:$simulator_port'}
YAML
python3 .ci/monitoring/incident.py "$simulator_port" "http://$alertmanager_address"
