//! `gpuwarden targets`.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use gpuwarden_code_targets::{
    AmdTarget, CodeImage, CudaImage, CudaTarget, DeviceCode, GpuTarget, LoadCoverage, ScanResult,
};
use gpuwarden_device::{Vendor, readings::CodeTarget};
use serde_json::{Value, json};

use crate::{
    cli::{
        args::TargetsArgs,
        output::{table::format_table, write_stdout},
        snapshot_source::{DetailLevel, SnapshotSource},
    },
    log::print_message,
    service::AppContext,
    snapshot::GpuState,
};

const EXIT_CODE_PARTIAL: i32 = 3;

/// A GPU of this node, or a target from `--arch`.
struct TargetGpu {
    index: Option<u32>,
    name: String,
    target: GpuTarget,
}

impl TargetGpu {
    fn format_row(&self, last_cell: String) -> [String; 4] {
        [
            self.index.map_or("-".into(), |index| index.to_string()),
            self.name.clone(),
            self.target.to_string(),
            last_cell,
        ]
    }
}

pub(crate) fn run_targets(context: &AppContext, args: &TargetsArgs) -> anyhow::Result<i32> {
    let scan = gpuwarden_code_targets::scan_paths(&args.paths);
    // For a single file, list its code images even if the node has no GPU.
    let is_single_file =
        matches!((&scan.files[..], &args.paths[..]), ([file], [path]) if *path == *file.path);
    if is_single_file && !args.json {
        write_stdout(format_image_table(&scan.files[0].contents) + "\n")?;
    }
    let TargetDevices { mut gpus, skipped_vendors } = find_target_devices(context, &args.arch)?;
    // A program cannot use another vendor's GPUs, so report those only if there are no others.
    let has_matching_vendor = |gpu: &TargetGpu| {
        get_overall_compatibility(&gpu.target, &scan) != LoadCoverage::OtherVendor
    };
    if args.arch.is_empty() && gpus.iter().any(has_matching_vendor) {
        gpus.retain(has_matching_vendor);
    }

    if args.json {
        write_stdout(format!("{}\n", build_json_report(&gpus, &scan)))?;
    } else if args.paths.is_empty() {
        write_stdout(format_table(
            ["GPU", "NAME", "TARGET", "COMPILE WITH"],
            gpus.iter().map(|gpu| gpu.format_row(gpu.target.format_compile_command())),
        ))?;
    } else if is_single_file {
        let rows = gpus.iter().map(|gpu| {
            gpu.format_row(gpu.target.check_compatibility(&scan.files[0].contents).detail)
        });
        write_stdout(format_table(["GPU", "NAME", "TARGET", "LOADS"], rows))?;
    } else if !scan.files.is_empty() {
        write_stdout(
            list_distinct_targets(&gpus)
                .into_iter()
                .map(|target| format_file_table(target, &scan))
                .collect::<Vec<_>>()
                .join("\n"),
        )?;
    }
    if args.paths.is_empty() {
        return Ok(0);
    }
    let exit_code = report_compatibility(&gpus, &scan)?;
    let has_code =
        |vendor: &Vendor| scan.files.iter().any(|file| file.contents.has_code_for_vendor(*vendor));
    Ok(if exit_code == 0 && skipped_vendors.iter().any(has_code) {
        EXIT_CODE_PARTIAL
    } else {
        exit_code
    })
}

fn report_compatibility(gpus: &[TargetGpu], scan: &ScanResult) -> anyhow::Result<i32> {
    for (path, error) in &scan.errors {
        print_message(&format!("cannot read {path}: {error}"));
    }
    if !scan.errors.is_empty() {
        return Ok(1);
    }
    ensure!(
        !scan.files.is_empty(),
        "no GPU code was found; a program's kernels may be in a library that it loads"
    );
    let mut exit_code = 0;
    for target in list_distinct_targets(gpus) {
        let count_files = |coverage| {
            scan.files
                .iter()
                .filter(|file| target.check_compatibility(&file.contents).coverage == coverage)
                .count()
        };
        match get_overall_compatibility(target, scan) {
            LoadCoverage::OtherVendor => bail!("no file has code for the vendor of {target}"),
            LoadCoverage::None if scan.files.len() == 1 => {
                bail!("the file has no code that loads on {target}")
            }
            LoadCoverage::None => bail!(
                "{} of the {} files have no code that loads on {target}",
                count_files(LoadCoverage::None),
                scan.files.len()
            ),
            LoadCoverage::Part => print_message(&format!(
                "only part of the code loads on {target}; it runs if it never launches a kernel from the rest"
            )),
            LoadCoverage::Unknown => print_message(&format!(
                "cannot determine whether externally stored kernels load on {target}"
            )),
            LoadCoverage::All => continue,
        }
        exit_code = EXIT_CODE_PARTIAL;
    }
    Ok(exit_code)
}

fn get_overall_compatibility(target: &GpuTarget, scan: &ScanResult) -> LoadCoverage {
    let coverages =
        scan.files.iter().map(|file| target.check_compatibility(&file.contents).coverage);
    coverages
        .chain(scan.errors.iter().map(|_| LoadCoverage::Unknown))
        .max()
        .unwrap_or(LoadCoverage::Unknown)
}

fn list_distinct_targets(gpus: &[TargetGpu]) -> Vec<&GpuTarget> {
    let by_name: BTreeMap<_, _> =
        gpus.iter().map(|gpu| (gpu.target.to_string(), &gpu.target)).collect();
    by_name.into_values().collect()
}

struct TargetDevices {
    gpus: Vec<TargetGpu>,
    /// The vendors of the GPUs that report no code target.
    skipped_vendors: Vec<Vendor>,
}

fn find_target_devices(
    context: &AppContext,
    requested_targets: &[GpuTarget],
) -> anyhow::Result<TargetDevices> {
    if !requested_targets.is_empty() {
        let to_target_gpu = |target: &GpuTarget| TargetGpu {
            index: None,
            name: "-".into(),
            target: target.clone(),
        };
        return Ok(TargetDevices {
            gpus: requested_targets.iter().map(to_target_gpu).collect(),
            skipped_vendors: Vec::new(),
        });
    }
    let snapshot = SnapshotSource::new(context, DetailLevel::Basic).poll_devices()?;
    if let Some(reason) = snapshot.devices.get_no_gpus_reason() {
        bail!("{reason}, or specify a target with --arch");
    }
    let mut gpus = Vec::new();
    let mut skipped_vendors = Vec::new();
    for (_, gpu) in snapshot.devices.list_gpus() {
        match get_gpu_target(gpu) {
            Some(target) => gpus.push(TargetGpu {
                index: Some(gpu.identity.index),
                name: gpu.identity.name.clone(),
                target,
            }),
            None => {
                print_message(&format!(
                    "{} is skipped, since it reports no code target",
                    gpu.identity
                ));
                skipped_vendors.push(gpu.identity.vendor);
            }
        }
    }
    ensure!(!gpus.is_empty(), "no GPU on this node reports a code target; specify one with --arch");
    Ok(TargetDevices { gpus, skipped_vendors })
}

fn get_gpu_target(gpu: &GpuState) -> Option<GpuTarget> {
    Some(match gpu.readings.properties.code_target.clone()? {
        CodeTarget::Cuda { major, minor } => GpuTarget::Cuda(CudaTarget {
            capability: (major, minor),
            cuda_version: gpuwarden_code_targets::parse_version(&gpu.identity.cuda_version),
        }),
        CodeTarget::Amd { processor, xnack, reported_sramecc, .. } => {
            GpuTarget::Amd(AmdTarget { processor, sramecc: reported_sramecc, xnack })
        }
    })
}

struct ImageRow {
    capability: String,
    target: String,
    kind: String,
    /// The number of fat binaries or bundles that contain this image.
    fat_binary_count: usize,
}

fn build_image_rows(contents: &DeviceCode) -> Vec<ImageRow> {
    let mut counts = BTreeMap::<CodeImage, usize>::new();
    for (images, count) in &contents.image_sets {
        for image in images {
            let image = match image {
                CodeImage::Cuda(image) => CodeImage::Cuda(CudaImage { is_stub: false, ..*image }),
                other => other.clone(),
            };
            *counts.entry(image).or_default() += count;
        }
    }
    let build_row = |(image, count)| match image {
        CodeImage::Cuda(image @ CudaImage { capability: (major, minor), ptx_version, .. }) => {
            ImageRow {
                capability: format!("{major}.{minor}"),
                target: image.to_string(),
                kind: ptx_version
                    .map_or("cubin".into(), |(major, minor)| format!("PTX {major}.{minor}")),
                fat_binary_count: count,
            }
        }
        CodeImage::Amd(code) => ImageRow {
            capability: "-".into(),
            target: code.to_string(),
            kind: if code.is_compiled_at_load() { "SPIR-V" } else { "code object" }.into(),
            fat_binary_count: count,
        },
    };
    counts.into_iter().map(build_row).collect()
}

fn format_image_table(contents: &DeviceCode) -> String {
    let total: usize = contents.image_sets.values().sum();
    let build_row = |ImageRow { capability, target, kind, fat_binary_count }| {
        [capability, target, kind, format!("{fat_binary_count} of {total}")]
    };
    format_table(
        ["CAPABILITY", "TARGET", "KIND", "FAT BINARIES"],
        build_image_rows(contents).into_iter().map(build_row),
    )
}

/// Sorts the least compatible files last, so that they stay visible in a terminal.
fn format_file_table(target: &GpuTarget, scan: &ScanResult) -> String {
    let mut file_results: Vec<_> = scan
        .files
        .iter()
        .map(|file| (&file.path, target.check_compatibility(&file.contents)))
        .collect();
    file_results.sort_by_key(|(_, compatibility)| compatibility.coverage);
    let rows =
        file_results.into_iter().map(|(path, compatibility)| [path.clone(), compatibility.detail]);
    let table = format_table(["FILE", &format!("LOADS ON {target}")], rows);
    format!("{table}Files with no GPU code: {}.\n", scan.skipped_file_count)
}

fn build_json_report(gpus: &[TargetGpu], scan: &ScanResult) -> Value {
    let target_to_json = |target: &GpuTarget| {
        let indices: Vec<_> =
            gpus.iter().filter(|gpu| gpu.target == *target).filter_map(|gpu| gpu.index).collect();
        let coverage = (!scan.files.is_empty()).then(|| get_overall_compatibility(target, scan));
        json!({"target": target.to_string(), "gpus": indices, "compile_with": target.format_compile_command(), "loads": coverage})
    };
    let file_to_json = |file: &gpuwarden_code_targets::ScannedFile| {
        let image_to_json = |ImageRow { target, kind, fat_binary_count, .. }| json!({"target": target, "kind": kind, "count": fat_binary_count});
        let compatibility_to_json = |target: &GpuTarget| {
            (target.to_string(), json!(target.check_compatibility(&file.contents)))
        };
        json!({
            "path": file.path,
            "code": Value::from_iter(build_image_rows(&file.contents).into_iter().map(image_to_json)),
            "verdicts": Value::from_iter(list_distinct_targets(gpus).into_iter().map(compatibility_to_json)),
        })
    };
    json!({
        "targets": Value::from_iter(list_distinct_targets(gpus).into_iter().map(target_to_json)),
        "files": Value::from_iter(scan.files.iter().map(file_to_json)),
        "passed_over": scan.skipped_file_count,
        "errors": Value::from_iter(scan.errors.iter().map(|(path, error)| json!({"path": path, "error": error}))),
    })
}
