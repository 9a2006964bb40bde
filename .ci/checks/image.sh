#!/usr/bin/env bash
# Builds the container image from $GPUWARDEN without a registry, runs it, and scrapes its metrics.
source .ci/lib.sh
source .ci/deploy/common.sh
install_apt_packages buildah procps

MAX_IMAGE_BYTES=40000000
buildah=(buildah --root "$TEMP_DIR/storage" --runroot "$TEMP_DIR/run" --storage-driver vfs)
ulimit_flags=(--ulimit nofile=4096:4096 --ulimit nproc=4096:4096)
export BUILDAH_ISOLATION=chroot
arch="$(dpkg --print-architecture)"

create_debian_root "$TEMP_DIR/debian"
base_container="$("${buildah[@]}" from scratch)"
"${buildah[@]}" add -q "$base_container" "$TEMP_DIR/debian" / >/dev/null
"${buildah[@]}" commit -q --rm "$base_container" localhost/debian >/dev/null

build_context="$TEMP_DIR/context"
install -D "$GPUWARDEN" "$build_context/target/dist/gpuwarden-$arch"
cp -r --parents .dockerignore LICENSE deploy/image "$build_context"

# build_image TAG FLAG...
build_image() {
    "${buildah[@]}" build --pull-never "${ulimit_flags[@]}" -f "$build_context/deploy/image/Dockerfile" \
        --build-arg BASE=localhost/debian -t "$@" "$build_context" \
        >"$TEMP_DIR/build.log" 2>&1 || fail_check "cannot build image $1: $(tail -n 20 "$TEMP_DIR/build.log")"
}

# check_size DESCRIPTION SIZE_BYTES
check_size() {
    [ "$2" -le $MAX_IMAGE_BYTES ] || fail_check "$1 is $2 bytes, which exceeds MAX_IMAGE_BYTES=$MAX_IMAGE_BYTES"
    echo "ok: $1 is $(numfmt --to=si --format=%.1f "$2")B unpacked"
}

# start_container CONTAINER ARGUMENT...: runs the image's entrypoint in the background.
start_container() {
    local entrypoint
    entrypoint="$("${buildah[@]}" inspect "$1" | jq -r '.OCIv1.config.Entrypoint[0]')"
    "${buildah[@]}" run "$1" -- "$entrypoint" "${@:2}" 2>"$TEMP_DIR/serve.log" &
    buildah_pid=$!
}

# stop_container: sends SIGTERM to the server, and sets $uid to the uid that it ran as.
stop_container() {
    local server_pid=$buildah_pid child_pid
    # buildah starts the server through intermediate processes, so find its last descendant.
    while child_pid="$(pgrep -P "$server_pid")"; do server_pid=$child_pid; done
    uid="$(awk '/^Uid/ { print $2 }' "/proc/$server_pid/status")"
    kill "$server_pid"
    wait "$buildah_pid" || fail_check "the container exited with status $? on SIGTERM: $(cat "$TEMP_DIR/serve.log")"
}

build_image localhost/gpuwarden --target prebuilt
container="$("${buildah[@]}" from --pull-never "${ulimit_flags[@]}" localhost/gpuwarden)"
root_directory="$("${buildah[@]}" mount "$container")"
check_size "the $arch image" "$(du -sb "$root_directory" | cut -f1)"
grep -q "BEGIN CERTIFICATE" "$root_directory/etc/ssl/certs/ca-certificates.crt" || fail_check "expected CA certificates in the image"
assert_equal "gpuwarden is the only executable in the image" "$root_directory/usr/bin/gpuwarden" \
    "$(find "$root_directory"/{,usr/}{bin,sbin} ! -type d)"
# NVML depends on these libraries, even if gpuwarden does not.
for library in libpthread.so.0 libdl.so.2 librt.so.1; do
    [ -n "$(find "$root_directory" -name "$library")" ] || fail_check "$library is missing from the image"
done

address="127.0.0.1:$(find_free_port)"
start_container "$container" --demo --listen "$address"
wait_until 30 curl -fsS "http://$address/readyz"
gpu_count="$(count_series gpu_up "http://$address/metrics")"
stop_container
assert_equal "the container runs as the non-root uid" 65532 "$uid"
assert_equal "the container exports gpu_up for each demo GPU" 8 "$gpu_count"

build_image localhost/gpuwarden:dcgm --target dcgm-exporter --build-arg BINARY_STAGE=prebuilt
container="$("${buildah[@]}" from --pull-never "${ulimit_flags[@]}" localhost/gpuwarden:dcgm)"
assert_equal "dcgm-exporter is a link to the binary" gpuwarden \
    "$(readlink "$("${buildah[@]}" mount "$container")/usr/bin/dcgm-exporter")"
assert_equal "the dcgm-exporter image requests every GPU from the container toolkit" \
    "NVIDIA_DISABLE_REQUIRE=true NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_MIG_MONITOR_DEVICES=all NVIDIA_VISIBLE_DEVICES=all" \
    "$("${buildah[@]}" inspect "$container" | jq -r '.OCIv1.config.Env | map(select(startswith("NVIDIA_"))) | sort | join(" ")')"
# The GPU Operator passes these DCGM_EXPORTER_* variables, and no arguments.
address="127.0.0.1:$(find_free_port)"
"${buildah[@]}" config --env "DCGM_EXPORTER_LISTEN=$address" --env DCGM_EXPORTER_KUBERNETES=true \
    --env DCGM_EXPORTER_COLLECTORS=/etc/dcgm-exporter/default-counters.csv \
    --env GPUWARDEN_HEALTH__KERNEL_LOG=/dev/null "$container"
start_container "$container"
wait_until 30 curl -fsS "http://$address/health"
stop_container
assert_equal "the dcgm-exporter container serves /health, and runs as root" 0 "$uid"

# Test the default build target with a stub cargo that copies the binary under test.
rust_container="$("${buildah[@]}" from --pull-never localhost/debian)"
install /dev/stdin "$("${buildah[@]}" mount "$rust_container")/usr/bin/cargo" <<EOF
#!/bin/sh
install -D target/dist/gpuwarden-$arch target/release/gpuwarden
EOF
"${buildah[@]}" commit -q --rm "$rust_container" localhost/rust >/dev/null
build_image localhost/compiled --build-arg RUST=localhost/rust
container="$("${buildah[@]}" from --pull-never "${ulimit_flags[@]}" localhost/compiled)"
assert_equal "the default target contains the binary that cargo built" "$("$GPUWARDEN" --version)" \
    "$("${buildah[@]}" run "$container" -- gpuwarden --version)"
assert_equal "the default target is not the dcgm-exporter image" "65532:65532 /usr/bin/gpuwarden" \
    "$("${buildah[@]}" inspect "$container" | jq -r '.OCIv1.config | "\(.User) \(.Entrypoint[0])"')"

# No binary is available for the other architecture, so build only its runtime stage.
other_arch=arm64 loader=ld-linux-aarch64.so.1
if [ "$arch" = arm64 ]; then other_arch=amd64 loader=ld-linux-x86-64.so.2; fi
build_image localhost/other --target runtime --build-arg "TARGETARCH=$other_arch"
root_directory="$("${buildah[@]}" mount "$("${buildah[@]}" from --pull-never localhost/other)")"
[ -n "$(find "$root_directory" -name $loader)" ] || fail_check "$loader is missing from the $other_arch runtime stage"
check_size "the $other_arch runtime stage" "$(du -sb "$root_directory" | cut -f1)"
