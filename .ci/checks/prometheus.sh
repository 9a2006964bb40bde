#!/usr/bin/env bash
# Lints the exposition format, and scrapes the demo with a real Prometheus: over plain HTTP, with
# dcgm-exporter's metric names, and over TLS with a client certificate and basic authentication. Also
# evaluates the usage rules on those scrapes.
source .ci/lib.sh
source .ci/monitoring/servers.sh
install_apt_packages openssl apache2-utils

start_demo
plain_address=$DEMO_ADDRESS
GPUWARDEN_COMPAT=dcgm start_demo
dcgm_address=$DEMO_ADDRESS

# create_certificate NAME [ARGUMENT]...: creates NAME.key and NAME.crt, self-signed unless -CA is passed.
create_certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj "/CN=$1" \
        -keyout "$TEMP_DIR/$1.key" -out "$TEMP_DIR/$1.crt" "${@:2}" 2>"$TEMP_DIR/openssl.log" ||
        fail_check "cannot create certificate $1: $(cat "$TEMP_DIR/openssl.log")"
}
leaf_extensions=(-addext "basicConstraints=critical,CA:FALSE" -addext subjectAltName=IP:127.0.0.1)
create_certificate ca
create_certificate other-ca
create_certificate server "${leaf_extensions[@]}" -CA "$TEMP_DIR/ca.crt" -CAkey "$TEMP_DIR/ca.key"
create_certificate client "${leaf_extensions[@]}" -CA "$TEMP_DIR/ca.crt" -CAkey "$TEMP_DIR/ca.key"
create_certificate untrusted-client "${leaf_extensions[@]}" -CA "$TEMP_DIR/other-ca.crt" -CAkey "$TEMP_DIR/other-ca.key"
cat >"$TEMP_DIR/web.yaml" <<YAML
tls_server_config:
  cert_file: server.crt
  key_file: server.key
  client_ca_file: ca.crt
  client_auth_type: RequireAndVerifyClientCert
basic_auth_users:
  prometheus: '$(htpasswd -nbB -C 6 '' valid-password | tr -d ':\n')'
YAML
start_demo --web.config.file "$TEMP_DIR/web.yaml"
tls_address=$DEMO_ADDRESS

# print_tls_job NAME CERTIFICATE USER PASSWORD: prints a scrape config, omitting an empty CERTIFICATE or USER.
print_tls_job() {
    echo "- {job_name: $1, scheme: https, static_configs: [{targets: ['$tls_address']}],"
    echo "   ${3:+basic_auth: {username: $3, password: $4\},}"
    echo "   tls_config: {ca_file: ca.crt${2:+, cert_file: $2.crt, key_file: $2.key}}}"
}
sed 's/interval: 1m/interval: 2s/' deploy/rules/gpuwarden.usage.rules.yaml >"$TEMP_DIR/usage.rules.yaml"
start_prometheus <<YAML
rule_files: [usage.rules.yaml]
scrape_configs:
- {job_name: plain, static_configs: [{targets: ['$plain_address']}]}
- {job_name: dcgm, static_configs: [{targets: ['$dcgm_address']}]}
- {job_name: no-tls, static_configs: [{targets: ['$tls_address']}], basic_auth: {username: prometheus, password: valid-password}}
$(print_tls_job secure client prometheus valid-password)
$(print_tls_job wrong-password client prometheus invalid-password)
$(print_tls_job wrong-user client nobody valid-password)
$(print_tls_job no-password client '' '')
$(print_tls_job wrong-certificate untrusted-client prometheus valid-password)
$(print_tls_job no-certificate '' prometheus valid-password)
YAML

for job in plain dcgm secure; do
    wait_until 60 has_query_result "up{job='$job'} == 1 and on () sum(gpu_up{job='$job'}) == 8"
    echo "$job: up = 1, with 8 GPUs"
done

# A MIG GPU has one series per instance, so aggregate by gpu.
wait_until 30 has_query_result 'count(max by (gpu) (DCGM_FI_DEV_SM_CLOCK{job="dcgm"}) * 1e6
    == on (gpu) gpu_clock_current_hertz{job="dcgm", clock="sm"}) == 8'
! has_query_result '{job="plain", __name__=~"DCGM_.*"}' ||
    fail_check "expected no DCGM_ series for job plain, which does not set compat"
echo "dcgm: DCGM_FI_DEV_SM_CLOCK equals the native clock on 8 GPUs, and is absent by default"

# assert_scrapes_rejected JOB ERROR_PATTERN: every scrape of JOB fails, and its lastError matches
# ERROR_PATTERN.
assert_scrapes_rejected() {
    wait_until 30 has_query_result "count_over_time(up{job='$1'}[5m]) >= 3"
    has_query_result "max_over_time(up{job='$1'}[5m]) == 0" ||
        fail_check "job $1: expected up = 0 for every scrape, found up = 1"
    local error
    error=$(fetch_url "$PROMETHEUS_URL/api/v1/targets" |
        jq -r --arg job "$1" '.data.activeTargets[] | select(.labels.job == $job).lastError')
    [[ $error =~ $2 ]] || fail_check "job $1: expected lastError to match $2, found: $error"
    echo "$1: up = 0 (${error##*\": })"
}
for job in wrong-password wrong-user no-password; do assert_scrapes_rejected $job 401; done
# In TLS 1.3 the client's request races the server's TLS alert, so the error text varies.
assert_scrapes_rejected wrong-certificate 'tls:|reset|broken pipe|EOF|closed'
assert_scrapes_rejected no-certificate 403
assert_scrapes_rejected no-tls 'malformed|400|reset|EOF'

# Test the query in docs/workloads.md. The demo has shared and MIG GPUs, which an incorrect join would count
# more than once.
pod_power_query=$(grep -m1 '^sum by (namespace, pod) (rate(gpu_workload_energy' docs/workloads.md)
pod_power_query=${pod_power_query/'"}[5m]'/'", job="plain"}[30s]'}
wait_until 90 has_query_result "abs((sum($pod_power_query)
    + sum(rate(gpu_workload_energy_joules_total{pod='', job='plain'}[30s]))
    + sum(rate(gpu_unallocated_energy_joules_total{job='plain'}[30s])))
    / sum(rate(gpu_energy_joules_total{job='plain'}[30s])) - 1) < 0.01"
echo "plain: pod, job and unallocated power sum to the node's power"

# The three demos have the same UUIDs, like overlapping exporters of one node, so their usage must count once.
wait_until 30 has_query_result 'abs(3600 * sum(sum_over_time(owner:gpu_hours:increase1m{label_team!=""}[1h]))
    / sum(workload:gpu_usage:total{counter="allocated", pod!=""}) - 1) < 0.01'
echo "the usage rules add up to the pods' counters, with the label team"

# Wait until the demo reports drift and an XID, so that those metric families are linted too.
wait_until 30 has_query_result 'gpu_clock_drift_info{job="plain"} and on () gpu_xid_errors_total{job="plain"}'
fetch_url "http://$plain_address/metrics" >"$TEMP_DIR/demo.prom"
for scrape_path in "$TEMP_DIR/demo.prom" tests/data/scrape.prom; do
    promtool check metrics <"$scrape_path"
    echo "${scrape_path##*/}: promtool accepts $(grep -c '^# TYPE' "$scrape_path") metric families"
done
