# Build from the repository's root: docker build -f deploy/image/Dockerfile .
#   --target prebuilt        Copies the binary from $BINARY, a path in the build context, instead of compiling.
#   --target dcgm-exporter   Replaces dcgm-exporter's image. To skip compiling, add --build-arg BINARY_STAGE=prebuilt.
#   --platform linux/amd64,linux/arm64
#                            Compiling for another architecture requires an emulator; a prebuilt binary does not.

# BASE's apt sources supply the runtime libraries, and RUST compiles.
# Both images are Debian 12, so that the runtime glibc matches the one that the binary is linked against.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG RUST=docker.io/library/rust:1.100-bookworm
# The stage that the dcgm-exporter target extends: compiled or prebuilt.
ARG BINARY_STAGE=compiled

FROM --platform=$BUILDPLATFORM $BASE AS unpack
ARG TARGETARCH
COPY deploy/image/unpack-glibc.sh /
RUN sh /unpack-glibc.sh "$TARGETARCH" /rootfs
# The runtime stage has no ln, and COPY preserves a symbolic link only inside a directory.
RUN mkdir /links && ln -s gpuwarden /links/dcgm-exporter

FROM scratch AS runtime
COPY --from=unpack /rootfs /
COPY LICENSE /usr/share/doc/gpuwarden/LICENSE
LABEL org.opencontainers.image.title=gpuwarden org.opencontainers.image.licenses=Apache-2.0
# The "utility" capability makes NVIDIA's container toolkit mount NVML.
ENV PATH=/usr/bin NVIDIA_DRIVER_CAPABILITIES=utility
USER 65532:65532
EXPOSE 9400
ENTRYPOINT ["/usr/bin/gpuwarden"]

FROM runtime AS prebuilt
ARG TARGETARCH
ARG BINARY=target/dist/gpuwarden-$TARGETARCH
COPY --chmod=755 $BINARY /usr/bin/gpuwarden

FROM $RUST AS compile
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM runtime AS compiled
COPY --from=compile /src/target/release/gpuwarden /usr/bin/gpuwarden

FROM $BINARY_STAGE AS dcgm-exporter
COPY --from=unpack /links/ /usr/bin/
# The GPU Operator's DaemonSet sets no user and none of these variables, so the image must. Only root can
# connect to the kubelet's socket. The container toolkit requires CAP_SYS_ADMIN for the MIG monitor devices.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_MIG_MONITOR_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_DISABLE_REQUIRE=true
USER 0:0
ENTRYPOINT ["/usr/bin/dcgm-exporter"]

# The last stage is the default target.
FROM compiled
