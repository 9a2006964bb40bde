//! Runs the examples in the README and in `docs/`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use gpuwarden_backends::sim::SimLoad;

use crate::support::{TestNode, tls::CertificateAuthority};

/// Returns the code blocks tagged `language` from every page whose file name contains
/// `name_filter`.
fn extract_code_blocks(name_filter: &str, language: &str) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([root.join("README.md")]);
    let is_selected = |name: &str| name.ends_with(".md") && name.contains(name_filter);
    let text: String = pages
        .filter(|path| is_selected(path.file_name().unwrap().to_str().unwrap()))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    let blocks: Vec<_> = text
        .split("```")
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .map(String::from)
        .collect();
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn config_examples_pass_check_config() {
    let node = TestNode::with_gpus(1);
    for example in extract_code_blocks("", "toml") {
        node.write_config(example);
        node.run_command(&["check-config"]).assert_success();
    }
}

#[test]
fn documented_defaults_match_default_config() {
    let file = config::File::from_str(
        &extract_code_blocks("configuration", "toml")[0],
        config::FileFormat::Toml,
    );
    let documented_config: gpuwarden::config::Config =
        gpuwarden::config::deserialize_config(config::Config::builder().add_source(file)).unwrap();
    assert_eq!(documented_config, gpuwarden::config::Config::default());
}

#[test]
fn web_config_example_passes_check_config() {
    let node = TestNode::with_gpus(1);
    let authority = CertificateAuthority::new("docs");
    let server_credentials = authority.issue_loopback_certificate();
    let example = extract_code_blocks("http", "yaml")[0]
        .replace("BCRYPT_HASH", &bcrypt::hash("x", 4).unwrap().replace("$2b$", "$2y$"));
    for (name, text) in [
        ("web.yml", example),
        ("tls.crt", server_credentials.certificate_pem),
        ("tls.key", server_credentials.key_pem),
        ("ca.crt", authority.to_pem()),
    ] {
        node.write_file(&format!("web/{name}"), text);
    }
    node.run_command(&["check-config", "--web.config.file", "web/web.yml"]).assert_success();
}

fn write_script(node: &TestNode, name: &str, text: &str) {
    // Copy with `cp`: a child of a parallel test could inherit a writable descriptor from this
    // process, and executing the script would then fail with `ETXTBSY`.
    node.write_file("script", text);
    assert!(
        Command::new("cp")
            .args([node.get_path("script"), node.get_path(name)])
            .status()
            .unwrap()
            .success()
    );
    fs::set_permissions(node.get_path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn command_examples_succeed() {
    let node = TestNode::with_gpus(1);
    write_script(&node, "bench", "#!/bin/sh\n");
    node.write_file("app", crate::targets::build_cuda_elf(".nv_fatbin", &["sm_90"]));
    let text = extract_code_blocks("", "sh").concat();
    let lines =
        text.lines().filter_map(|line| line.trim_start_matches("sudo ").strip_prefix("gpuwarden "));
    for line in lines.map(|line| line.split(" #").next().unwrap().replace(":9400", ":0")) {
        let argv: Vec<_> = line.split_whitespace().collect();
        node.with_model(0, |gpu| {
            gpu.load = if argv.contains(&"run") || argv[0] == "tune" {
                SimLoad::Busy
            } else {
                SimLoad::Idle
            }
        });
        if argv[0].starts_with("--") && !argv.contains(&"run") {
            node.start_service(&argv).assert_clean_shutdown();
        } else if argv[0] == "tune" {
            // The timing of the command decides between a recommendation and none.
            let output = node.run_command(&argv);
            assert!(matches!(output.exit_code, Some(0 | 3)), "{}", output.stderr);
        } else {
            node.run_command(&argv).assert_success();
        }
    }
}

#[test]
fn modules_import_only_earlier_modules() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let sentence = page.split_once("in this order:").unwrap().1.split_once('.').unwrap().0;
    let modules: Vec<_> = sentence.split('`').skip(1).step_by(2).collect();
    for (index, module) in modules.iter().enumerate() {
        let later_modules = modules[index + 1..].join("|");
        let pattern = format!(r"crate::(\{{([^;]*[\s,])?)?({later_modules})::");
        let pattern = regex_lite::Regex::new(&pattern).unwrap();
        let paths = walkdir::WalkDir::new(root.join("src"))
            .into_iter()
            .map(|entry| entry.unwrap().into_path());
        let module_path = root.join("src").join(module);
        let paths: Vec<_> = paths
            .filter(|path| path.is_file() && path.with_extension("").starts_with(&module_path))
            .collect();
        assert!(!paths.is_empty(), "no module {module}");
        for path in paths.iter().filter(|path| !path.ends_with("tests.rs")) {
            let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
            let source = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            assert_eq!(pattern.find(source).map(|import| import.as_str()), None, "{path:?}");
        }
    }
}
