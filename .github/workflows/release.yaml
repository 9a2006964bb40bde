name: Release artefacts

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    # The same image in which ci.yaml builds and tests the packages.
    container: rust:1.100-bookworm
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: apt-get update && apt-get install -y --no-install-recommends python3-venv rpm
      - name: Build
        run: |
          binary="$(deploy/release/build.sh)"
          deploy/release/check-glibc.sh "$binary"
          install -D "$binary" "target/dist/gpuwarden-$ARCH"
      - name: Check the tag against the version
        if: github.ref_type == 'tag'
        run: test "$("target/dist/gpuwarden-$ARCH" --version)" = "gpuwarden ${GITHUB_REF_NAME#v}"
      - name: Package
        run: |
          deploy/deb/build.sh "target/dist/gpuwarden-$ARCH" target/dist
          deploy/rpm/build.sh "target/dist/gpuwarden-$ARCH" target/dist
          cd target/dist
          sha256sum gpuwarden* >"SHA256SUMS-$ARCH"
      - name: Install the .deb and run it
        run: |
          dpkg --install target/dist/*.deb
          gpuwarden --demo status
      - uses: actions/upload-artifact@v7
        with:
          name: gpuwarden-${{ matrix.arch }}
          path: target/dist/
          if-no-files-found: error

  images:
    name: Build the container images
    needs: build
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: gpuwarden-${{ matrix.arch }}
          path: target/dist
      - name: Build, run and save
        run: |
          # An artifact does not preserve file modes.
          chmod +x "target/dist/gpuwarden-$ARCH"
          version="$("target/dist/gpuwarden-$ARCH" --version)"
          image="gpuwarden:${version#gpuwarden }"
          docker build -f deploy/image/Dockerfile --target prebuilt -t "$image" .
          docker build -f deploy/image/Dockerfile --target dcgm-exporter --build-arg BINARY_STAGE=prebuilt -t "$image-dcgm" .
          docker run --rm "$image" --demo status
          docker run --rm "$image-dcgm" --version
          docker save --output "gpuwarden-images-$ARCH.tar" "$image" "$image-dcgm"
      - uses: actions/upload-artifact@v7
        with:
          name: gpuwarden-images-${{ matrix.arch }}
          path: gpuwarden-images-${{ matrix.arch }}.tar
          if-no-files-found: error

  rhel-8:
    name: Install the RPM on a rebuild of RHEL 8
    needs: build
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: gpuwarden-${{ matrix.arch }}
      - run: docker run --rm -v "$PWD:/dist:ro" almalinux:8 sh -c 'rpm --install /dist/*.rpm && gpuwarden --demo=1 status'
