//! `gpuwarden targets`, on synthetic files. `.ci/checks/targets.sh` tests files built by nvcc.

use std::io::{Cursor, Read, Write};

use object::write::Object;

use crate::support::TestNode;

/// Builds a fat binary from space-separated nvcc image names. The PTX ISA version is 8.0, or 9.9
/// if the name ends with `!`.
fn build_fat_binary(images: &str) -> Vec<u8> {
    let mut entries = Vec::new();
    for name in images.split(' ') {
        let (kind, target) = name.trim_end_matches('!').split_once('_').unwrap();
        let mut entry = vec![0; 64 + 24];
        entry[0] =
            ["", "compute", "sm", "lto"].iter().position(|known_kind| *known_kind == kind).unwrap()
                as u8;
        entry[4] = 64;
        entry[8] = 24;
        (entry[24], entry[26]) = if name.ends_with('!') { (9, 9) } else { (0, 8) };
        entry[28] = target.trim_end_matches(['a', 'f']).parse().unwrap();
        entry[42] = u8::from(target.ends_with('a')) << 4 | u8::from(target.ends_with('f')) << 5;
        entries.extend(entry);
    }
    [&[0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0][..], &(entries.len() as u64).to_le_bytes(), &entries]
        .concat()
}

/// Builds an offload bundle in the layout that Clang documents, with eight bytes of code for each
/// target.
fn build_offload_bundle(targets: &str) -> Vec<u8> {
    let ids = targets.split(' ').map(|target| format!("hipv4-amdgcn-amd-amdhsa--{target}"));
    let ids: Vec<_> = ["host-x86_64-unknown-linux--".to_owned()].into_iter().chain(ids).collect();
    let mut bytes = [&b"__CLANG_OFFLOAD_BUNDLE__"[..], &(ids.len() as u64).to_le_bytes()].concat();
    for id in ids {
        bytes.extend([5000, 8, id.len() as u64].map(u64::to_le_bytes).concat());
        bytes.extend(id.bytes());
    }
    bytes.resize(5008, 0);
    bytes
}

fn compress_bundle(bundle: &[u8], version: u8, is_zstd: bool) -> Vec<u8> {
    let mut compressed = Vec::new();
    if is_zstd {
        compressed =
            ruzstd::encoding::compress_to_vec(bundle, ruzstd::encoding::CompressionLevel::Fastest);
    } else {
        flate2::read::ZlibEncoder::new(bundle, Default::default())
            .read_to_end(&mut compressed)
            .unwrap();
    }
    let sizes = match version {
        1 => (bundle.len() as u32).to_le_bytes().to_vec(),
        2 => [compressed.len() as u32 + 24, bundle.len() as u32].map(u32::to_le_bytes).concat(),
        _ => [compressed.len() as u64 + 32, bundle.len() as u64].map(u64::to_le_bytes).concat(),
    };
    [&b"CCOB"[..], &[version, 0, is_zstd.into(), 0], &sizes, &[7; 8], &compressed].concat()
}

fn build_wheel(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut wheel = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in members {
        wheel.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        wheel.write_all(contents).unwrap();
    }
    wheel.finish().unwrap().into_inner()
}

fn build_archive(members: &[&[u8]]) -> Vec<u8> {
    let mut bytes = b"!<arch>\n".to_vec();
    for member in members {
        bytes.extend(format!("{:<48}{:<10}`\n", "member.o/", member.len()).bytes());
        bytes.extend(*member);
        bytes.resize(bytes.len().next_multiple_of(2), b'\n');
    }
    bytes
}

pub fn build_cuda_elf(section: &str, fat_binaries: &[&str]) -> Vec<u8> {
    build_elf(section, fat_binaries.iter().map(|images| build_fat_binary(images)), 64)
}

fn build_elf(section: &str, parts: impl IntoIterator<Item = Vec<u8>>, alignment: u64) -> Vec<u8> {
    let mut file = Object::new(
        object::BinaryFormat::Elf,
        object::Architecture::X86_64,
        object::Endianness::Little,
    );
    let section = file.add_section(Vec::new(), section.into(), object::SectionKind::ReadOnlyData);
    for part in parts {
        file.append_section_data(section, &part, alignment);
    }
    file.write().unwrap()
}

fn normalize_table_rows(table: &str) -> Vec<String> {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn targets_without_paths_lists_gpu_targets() {
    let table = TestNode::with_gpus(1).run_command(&["targets"]).assert_success().stdout;
    assert_eq!(
        normalize_table_rows(&table)[1..],
        ["0 NVIDIA H100 80GB HBM3 sm_90 nvcc -gencode arch=compute_90,code=sm_90"]
    );
}

#[test]
fn every_embedded_image_is_listed() {
    let node = TestNode::with_gpus(1);
    node.write_file(
        "app",
        build_cuda_elf(
            ".nv_fatbin",
            &["sm_90 sm_75 compute_75 lto_90 compute_100f", "sm_90a sm_75"],
        ),
    );
    assert_eq!(
        normalize_table_rows(&node.run_command(&["targets", "app"]).assert_success().stdout)[1..6],
        [
            "7.5 sm_75 cubin 2 of 2",
            "7.5 compute_75 PTX 8.0 1 of 2",
            "9.0 sm_90 cubin 1 of 2",
            "9.0 sm_90a cubin 1 of 2",
            "10.0 compute_100f PTX 8.0 1 of 2"
        ]
    );
}

#[test]
fn compatibility_follows_cuda_rules() {
    let node = TestNode::with_gpus(1);
    for (capability, fat_binaries, expected_result, expected_code) in [
        ((8, 9), &["sm_80 sm_86 sm_90 compute_89"][..], "native sm_86", 0),
        ((8, 0), &["sm_86 sm_75"], "none", 1),
        (
            (9, 0),
            &["sm_89 compute_75 compute_86 compute_100"],
            "compiled at start-up from compute_86",
            0,
        ),
        ((9, 0), &["sm_90 sm_90a"], "native sm_90a", 0),
        ((10, 0), &["sm_90a compute_90a"], "none", 1),
        ((10, 3), &["sm_100a compute_100f"], "compiled at start-up from compute_100f", 0),
        ((10, 3), &["sm_100f"], "native sm_100f", 0),
        ((10, 0), &["sm_103f compute_103f"], "none", 1),
        ((12, 0), &["compute_100f sm_110f"], "none", 1),
        ((9, 0), &["compute_75!"], "none: the PTX needs a newer driver", 1),
        ((9, 0), &["sm_90", "sm_90", "sm_80"], "native sm_90 (2); none (1)", 3),
    ] {
        node.with_gpu(0, |gpu| gpu.capability = capability);
        node.write_file("app", build_cuda_elf(".nv_fatbin", fat_binaries));
        let output = node.run_command(&["targets", "app"]);
        assert_eq!(
            (
                output
                    .stdout
                    .lines()
                    .find(|line| line.contains("H100"))
                    .unwrap()
                    .rsplit("  ")
                    .next(),
                output.exit_code
            ),
            (Some(expected_result), Some(expected_code)),
            "{fat_binaries:?}"
        );
    }
}

#[test]
fn invalid_file_is_rejected_with_reason() {
    let node = TestNode::with_gpus(1);
    let elf = build_cuda_elf(".nv_fatbin", &["sm_90"]);
    let fat_binary = build_fat_binary("sm_90");
    let wheel = build_wheel(&[("a.so", &elf)]);
    for (contents, expected_error) in [
        (&b""[..], "no GPU code was found"),
        (b"#!/bin/sh\n", "no GPU code was found"),
        (&elf[..elf.len() / 2], "truncated or corrupt"),
        (&fat_binary[..fat_binary.len() - 1], "truncated or corrupt"),
        (&build_cuda_elf(".rodata", &["sm_90"]), "no GPU code was found"),
        (&wheel[..wheel.len() - 30], "the archive is truncated or corrupt"),
        (&build_archive(&[&elf])[..200], "the archive is truncated or corrupt"),
        (
            &(0..4).fold(elf.clone(), |inner, _| build_wheel(&[("a.whl", &inner)])),
            "nesting depth exceeds the limit of 3",
        ),
        (
            &(0..4).fold(elf.clone(), |inner, _| build_archive(&[&inner])),
            "nesting depth exceeds the limit of 3",
        ),
        (&build_wheel(&[(&"a".repeat(60_000), &wheel)]), "name of 60000 bytes exceeds the limit"),
        (&build_offload_bundle("gfx942")[..100], "truncated or corrupt"),
    ] {
        node.write_file("app", contents);
        node.run_command(&["targets", "app"]).assert_failure(expected_error);
    }
    node.run_command(&["targets", "/dev/zero"]).assert_failure("not a regular file");
    node.run_command(&["targets", "missing"]).assert_failure("cannot read missing: No such file");
}

#[test]
fn amd_code_is_matched_by_processor_and_features() {
    let node = TestNode::with_gpus(0);
    let first_bundle =
        build_offload_bundle("gfx90a:xnack+ gfx90a:xnack- gfx942:sramecc+ gfx11-generic");
    let second_bundle = build_offload_bundle("gfx90a gfx942 gfx11-generic gfx1100");
    for (compression, alignment) in [
        (None, 4096),
        (None, 8),
        (Some((1, false)), 4096),
        (Some((1, true)), 8),
        (Some((2, false)), 1),
        (Some((2, true)), 4096),
        (Some((3, true)), 8),
    ] {
        let encode_bundle = |bundle: &Vec<u8>| {
            compression.map_or(bundle.clone(), |(version, is_zstd)| {
                compress_bundle(bundle, version, is_zstd)
            })
        };
        node.write_file(
            "app",
            build_elf(".hip_fatbin", [&first_bundle, &second_bundle].map(encode_bundle), alignment),
        );
        for (arch, expected_result, expected_code) in [
            ("gfx90a:xnack+", "native gfx90a (1); native gfx90a:xnack+ (1)", 0),
            (
                "gfx942:sramecc-",
                "native gfx942 (1); none: it needs another setting of xnack or sramecc (1)",
                3,
            ),
            ("gfx1100", "native gfx11-generic (1); native gfx1100 (1)", 0),
            ("gfx950", "none", 1),
            ("sm_90", "compiled for another vendor's GPUs", 1),
        ] {
            let output = node.run_command(&["targets", "--arch", arch, "app"]);
            assert!(
                output.get_normalized_stdout().ends_with(&format!("{arch} {expected_result}"))
                    && output.exit_code == Some(expected_code),
                "{compression:?}: {}",
                output.stdout
            );
        }
    }
    assert_eq!(node.get_calls(), [""; 0]);
}

#[test]
fn targets_of_recent_llvm_releases_are_recognized() {
    let node = TestNode::with_gpus(0);
    let mut with_environment = build_offload_bundle("???????gfx942");
    let index = with_environment.iter().position(|byte| *byte == b'?').unwrap();
    with_environment[index - 1..index + 7].copy_from_slice(b"unknown-");
    for (contents, arch, expected_result, expected_code) in [
        (with_environment, "gfx942", "native gfx942", 0),
        (build_offload_bundle("gfx12-5-generic"), "gfx1250", "native gfx12-5-generic", 0),
        (build_offload_bundle("gfx11-7-generic"), "gfx1171", "native gfx11-7-generic", 0),
        (build_offload_bundle("gfx13-generic"), "gfx1310", "native gfx13-generic", 0),
        (build_offload_bundle("gfx13-generic"), "gfx942", "gfx942 none", 1),
        (build_offload_bundle("gfx99-generic"), "gfx942", "newer than this release", 3),
        (build_offload_bundle("gfx99-generic gfx942"), "gfx942", "native gfx942", 0),
        (build_elf(".llvm.offloading", [vec![1; 8]], 8), "sm_90", "no readable kernels", 3),
    ] {
        node.write_file("app", contents);
        let output = node.run_command(&["targets", "--arch", arch, "app"]);
        assert!(output.get_normalized_stdout().contains(expected_result), "{}", output.stdout);
        assert_eq!(output.exit_code, Some(expected_code), "{expected_result}");
    }
}

#[test]
fn invalid_arch_flag_is_rejected() {
    let node = TestNode::with_gpus(0);
    assert!(
        node.run_command(&["targets", "--arch", "hopper"])
            .stderr
            .contains("expected a target such as sm_120")
    );
}

#[test]
fn directory_scan_reports_each_file() {
    let node = TestNode::with_gpus(1);
    let elf_with_ptx = build_cuda_elf(".nv_fatbin", &["sm_90 compute_90"]);
    let elf_without_ptx = build_cuda_elf("__nv_relfatbin", &["sm_90"]);
    node.write_file(
        "env/a.whl",
        build_wheel(&[("pkg/lib.so.1", &elf_with_ptx), ("pkg/__init__.py", b"")]),
    );
    node.write_file("env/data.npz", build_wheel(&[("lib.so", &elf_without_ptx)]));
    node.write_file(
        "env/lib/b.a",
        build_archive(&[&elf_without_ptx, &build_cuda_elf(".rodata", &[]), &elf_with_ptx]),
    );
    node.write_file("env/lib/c.so", build_cuda_elf(".rocm_kpack_ref", &[]));
    node.write_file("d.ptx", "// by hand\r\n.version 8.0\r\n.target sm_80, debug\r\n");
    std::os::unix::fs::symlink("b.a", node.get_path("env/lib/same.a")).unwrap();
    std::os::unix::fs::symlink("..", node.get_path("env/lib/loop")).unwrap();

    let output = node.run_command(&["targets", "--json", "--arch", "sm_90,12.0", "env", "d.ptx"]);
    let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    let describe_file = |file: &serde_json::Value| {
        format!("{} {}", file["path"], file["verdicts"]["sm_120"]["loads"]).replace('"', "")
    };
    let files: Vec<_> = report["files"].as_array().unwrap().iter().map(describe_file).collect();
    assert_eq!(
        files,
        [
            "env/a.whl!pkg/lib.so.1 all",
            "env/lib/b.a part",
            "env/lib/c.so other_vendor",
            "d.ptx all"
        ]
    );
    assert_eq!((output.exit_code, &report["passed_over"]), (Some(3), &2.into()));
    assert!(
        node.run_command(&["targets", "env/a.whl", "d.ptx"])
            .assert_success()
            .get_normalized_stdout()
            .contains("d.ptx compiled at start-up from compute_80")
    );
}

#[test]
fn unreadable_code_makes_result_unknown() {
    let node = TestNode::with_gpus(1);
    let get_compatibility = |arch, paths: &[&str]| {
        let output = node.run_command(&[&["targets", "--json", "--arch", arch], paths].concat());
        let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
        (report["targets"][0]["loads"].as_str().unwrap().to_owned(), output.exit_code.unwrap())
    };
    let cuda = build_cuda_elf(".nv_fatbin", &["sm_90"]);
    let external_hip = build_cuda_elf(".rocm_kpack_ref", &[]);
    node.write_file("both.a", build_archive(&[&cuda, &external_hip]));
    node.write_file("bad.ptx", "not PTX");
    assert_eq!(get_compatibility("sm_90", &["both.a"]), ("all".into(), 0));
    assert_eq!(get_compatibility("gfx942", &["both.a"]), ("unknown".into(), 3));
    assert_eq!(get_compatibility("sm_90", &["both.a", "bad.ptx"]), ("unknown".into(), 1));
}

#[test]
fn compressed_stub_cubin_is_inconclusive() {
    let node = TestNode::with_gpus(1);
    let stub = build_cuda_elf(".rodata", &[]);
    let mut compressed = vec![0; 2 * stub.len()];
    let compressed_size = lz4_flex::block::compress_into(&stub, &mut compressed).unwrap();
    // Header fields as in cuFFT 11.4: the compressed size, the LZ4 flag and the uncompressed
    // size.
    let mut bytes = build_fat_binary("sm_52");
    bytes.truncate(16 + 64);
    bytes.extend(&compressed);
    for (offset, value) in [
        (8, 64 + compressed.len()),
        (24, compressed.len()),
        (32, compressed_size),
        (56, 0x2011),
        (72, stub.len()),
    ] {
        bytes[offset..offset + 4].copy_from_slice(&(value as u32).to_le_bytes());
    }
    node.write_file("lib.so", build_elf(".nv_fatbin", [bytes], 8));
    let output = node.run_command(&["targets", "lib.so"]);
    assert!(
        output.exit_code == Some(3) && output.stdout.contains("stored externally"),
        "{}",
        output.stdout
    );
}

#[test]
fn corrupt_file_scan_stays_within_bounds() {
    let node = TestNode::with_gpus(0);
    let mut rng = fastrand::Rng::with_seed(7);
    let cuda = build_cuda_elf(".nv_fatbin", &["sm_90 compute_90", "sm_75"]);
    let hip = build_elf(
        ".hip_fatbin",
        [compress_bundle(&build_offload_bundle("gfx90a gfx942"), 2, true)],
        8,
    );
    for original in [
        build_archive(&[&cuda]),
        build_wheel(&[("a.so", &cuda)]),
        build_offload_bundle("gfx90a gfx942")[..180].into(),
        cuda,
        hip,
    ] {
        let mut error_count = 0;
        for _ in 0..1000 {
            let mut corrupted = original.clone();
            for _ in 0..rng.usize(1..6) {
                corrupted[rng.usize(..original.len())] =
                    rng.choice([0, 0xff, 0x7f, 1, 16]).unwrap();
            }
            std::fs::write(node.get_path("app"), corrupted).unwrap();
            let scan = gpuwarden_code_targets::scan_paths(&[node.get_path("app")]);
            let image_sets = scan.files.iter().flat_map(|file| &file.contents.image_sets);
            assert!(image_sets.map(|(images, count)| images.len() * count).sum::<usize>() <= 4);
            error_count += scan.errors.len();
        }
        assert!(error_count > 100, "{error_count} scan errors, expected more than 100");
    }
}
