#!/usr/bin/env bash
# Tests `gpuwarden targets` on files built by nvcc and Clang, and compares its output for CUDA files with
# cuobjdump's.
source .ci/lib.sh
install_apt_packages g++ clang-19 clang-tools-19 lld-19
install_conda_packages cuda cuda-nvcc-tools cuda-nvcc-impl cuda-cuobjdump cuda-cudart-dev cuda-version=13.2

# assert_targets EXPECTED_STATUS EXPECTED_SUFFIX ARGUMENT...: runs `gpuwarden targets ARGUMENT...`, and
# checks its exit status and that a line of its output ends with EXPECTED_SUFFIX.
assert_targets() {
    local expected_status=$1 expected_suffix=$2 status=0
    shift 2
    "$GPUWARDEN" targets "$@" >listing 2>&1 || status=$?
    if [ "$status" != "$expected_status" ] || ! grep -q -- " $expected_suffix\$" listing; then
        fail_check "targets $*: expected status $expected_status and a line ending in '$expected_suffix'," \
            "found status $status and: $(cat listing)"
    fi
}

# list_targets: prints the targets in the file `listing`, sorted and on one line.
list_targets() {
    awk '$3 ~ /^(cubin|PTX|code)$/ { print $2 }' listing | LC_ALL=C sort | xargs
}

cd "$TEMP_DIR"
echo '__global__ void double_values(float *x) { x[threadIdx.x] *= 2; } int main() { double_values<<<1, 1>>>(0); }' >kernel.cu
gencode_flags=()
for target in 75 86 90 90a 100a 100f 103f 120; do
    gencode_flags+=(-gencode "arch=compute_$target,code=[sm_$target,compute_$target]")
done
runtime_library_flag="-L$TOOLS_DIR/conda-cuda/targets/$(uname -m)-linux/lib"
nvcc "${gencode_flags[@]}" "$runtime_library_flag" kernel.cu -o executable
nvcc "${gencode_flags[@]}" "$runtime_library_flag" -shared -Xcompiler -fPIC -Xfatbin -compress-all kernel.cu -o library.so
nvcc "${gencode_flags[@]}" -fatbin kernel.cu -o bare.fatbin
nvcc -arch=sm_90 -rdc=true "$runtime_library_flag" kernel.cu -o separately-linked
nvcc -arch=sm_90 -c kernel.cu -o object.o
nvcc -arch=sm_90 -dc kernel.cu -o relocatable.o
nvcc -gencode 'arch=compute_80,code=[sm_80,sm_90]' -c kernel.cu -o portable.o
nvcc -lib object.o portable.o -o archive.a

for file in executable library.so bare.fatbin separately-linked object.o relocatable.o archive.a; do
    # cuobjdump's list of cubins omits the f suffix, so parse its header dump instead.
    cuobjdump "$file" | awk '/^Fatbin (elf|ptx)/ { kind = $2 } /^arch = / { print kind, $3 }' | sort -u >expected-images
    "$GPUWARDEN" --demo=1 targets "$file" >listing
    awk '$3 == "cubin" { print "elf", $2 } $3 == "PTX" { sub("compute", "sm", $2); print "ptx", $2 }' listing | sort -u >actual-images
    diff expected-images actual-images || fail_check "gpuwarden and cuobjdump list different images for $file"
    grep -q 'native sm_90' listing || fail_check "expected 'native sm_90' in the listing of $file"
    echo "$file: $(wc -l <actual-images) image types, equal to cuobjdump's"
done
assert_targets 3 'native sm_80 (1); none (1)' --arch sm_86 archive.a

for target in 75 90a 100f; do
    nvcc -arch="sm_$target" -cubin kernel.cu -o "$target.cubin"
    nvcc -arch="compute_$target" -ptx kernel.cu -o "$target.ptx"
    assert_targets 0 "native sm_$target" --arch "sm_${target%[af]}" "$target.cubin"
    assert_targets 0 "compiled at start-up from compute_$target" --arch "sm_${target%[af]}" "$target.ptx"
done
assert_targets 0 'native sm_100f' --arch sm_103 100f.cubin
assert_targets 1 none --arch sm_100 90a.ptx
echo "cubins and PTX: each listed target equals the -arch value"

# nvcc adds an empty cubin for the link-time architecture, which must not be reported as compatible code.
nvcc -gencode arch=compute_80,code=sm_80 -c kernel.cu
nvcc -arch=sm_90 "$runtime_library_flag" kernel.o -o sm_80-only
assert_targets 1 none --demo=1 sm_80-only
echo "sm_80-only: incompatible with sm_90, despite its sm_90 stub"

python3 -m zipfile -c package.whl library.so sm_80-only kernel.cu
assert_targets 0 'native sm_80' --arch sm_80 package.whl
assert_targets 1 '1 of the 2 files have no code that loads on sm_90' --arch sm_90 package.whl
grep -q '^Files with no GPU code: 1\.$' listing ||
    fail_check "expected kernel.cu in package.whl to be counted as a file with no GPU code"
echo "package.whl: each archive member is evaluated separately"

# ROCm's headers are not installed, so the source declares the symbols that the kernel's host stub uses.
cat >kernel.hip <<'SOURCE'
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
__attribute__((global)) void double_values(float *x) { *x *= 2; }
SOURCE
compile_hip() {
    /usr/lib/llvm-19/bin/clang -x hip -nogpuinc -nogpulib -fPIC -w -c kernel.hip "$@"
}
amd_targets='gfx1100 gfx90a:xnack+ gfx942:sramecc+:xnack-'
offload_flag="--offload-arch=${amd_targets// /,}"
compile_hip "$offload_flag" -o plain.o
compile_hip "$offload_flag" --offload-compress -o compressed.o
compile_hip "$offload_flag" -fgpu-rdc -o relocatable-hip.o
compile_hip "$offload_flag" --offload-device-only -o plain.hipfb
compile_hip "$offload_flag" --offload-device-only --offload-compress -o compressed.hipfb
[ "$(head -c 4 compressed.hipfb)" = CCOB ] ||
    fail_check "expected the magic number CCOB in compressed.hipfb: Clang ignored --offload-compress"

for file in plain.o compressed.o relocatable-hip.o plain.hipfb compressed.hipfb; do
    assert_targets 0 'native gfx942:sramecc+:xnack-' --arch gfx942,gfx90a:xnack+,gfx1100 "$file"
    [ "$(list_targets)" = "$amd_targets" ] || fail_check "$file: expected [$amd_targets], found [$(list_targets)]"
    assert_targets 1 'none: it needs another setting of xnack or sramecc' --arch gfx90a "$file"
    echo "$file: the listed targets equal the --offload-arch values"
done

compile_hip --offload-arch=gfx942:xnack- --offload-device-only --no-gpu-bundle-output -o bare.co
assert_targets 0 'native gfx942:xnack-' --arch gfx942 bare.co
compile_hip --offload-arch=gfx11-generic -mcode-object-version=6 -Ddouble_values=double_values_generic -o generic.o
assert_targets 0 'native gfx11-generic' --arch gfx1101 generic.o
assert_targets 1 none --arch gfx1200 generic.o
g++ -shared compressed.o generic.o -o two-bundles.so
assert_targets 3 'native gfx11-generic (1); none (1)' --arch gfx1101 two-bundles.so
echo "bare.co, generic.o and two-bundles.so: evaluated by AMD's compatibility rules"
