//! TLS, authentication, and resource limits for slow or invalid HTTP clients.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use headers::{Authorization, authorization::Credentials as _};

use crate::support::{
    ServiceProcess, TestNode,
    tls::{CertificateAuthority, TlsCredentials, create_http_agent},
    wait_until, wait_until_equal,
};

const TLS_CONFIG: &str = "tls_server_config:\n  cert_file: tls.crt\n  key_file: tls.key\n";

fn install_certificate(node: &TestNode, authority: &CertificateAuthority) {
    let server_credentials = authority.issue_loopback_certificate();
    node.write_file("tls.key", server_credentials.key_pem);
    node.write_file("tls.crt", server_credentials.certificate_pem);
}

fn start_with_web_config(
    node: &TestNode,
    web_config: &str,
    trusted_authority: Option<&CertificateAuthority>,
) -> ServiceProcess {
    node.write_file("web.yml", web_config);
    let mut service = ServiceProcess::start_listening(
        node.build_command(&[&format!("--web.config.file={}", node.get_path("web.yml").display())]),
    );
    service.agent = create_http_agent(trusted_authority, None);
    service
}

fn format_basic_auth_config(name: &str, password: &str) -> String {
    format!("basic_auth_users:\n  {name}: {}\n", bcrypt::hash(password, 4).unwrap())
}

fn request_with_basic_auth(service: &ServiceProcess, name: &str, password: &str) -> u16 {
    let request = service.agent.get(format!("{}/metrics", service.url));
    request
        .header("authorization", Authorization::basic(name, password).0.encode())
        .call()
        .unwrap()
        .status()
        .as_u16()
}

fn start_tls_service(authority: &CertificateAuthority) -> (TestNode, ServiceProcess) {
    let node = TestNode::with_gpus(1);
    install_certificate(&node, authority);
    let service = start_with_web_config(&node, TLS_CONFIG, Some(authority));
    service.wait_for_metric("gpu_up", 1.0);
    (node, service)
}

#[test]
fn tls_listener_rejects_plain_http() {
    let (_node, service) = start_tls_service(&CertificateAuthority::new("trusted"));
    assert!(
        create_http_agent(None, None)
            .get(format!("http://{}/metrics", service.get_address()))
            .call()
            .is_err()
    );
}

#[test]
fn certificate_reload_waits_for_matching_key() {
    let old_authority = CertificateAuthority::new("old");
    let new_authority = CertificateAuthority::new("new");
    let (node, mut service) = start_tls_service(&old_authority);
    node.write_file("tls.crt", new_authority.issue_loopback_certificate().certificate_pem);
    service.wait_for_log("cert_file and key_file are not a valid key pair");
    service.agent = create_http_agent(Some(&old_authority), None);
    service.wait_for_metric("gpuwarden_config_last_reload_successful", 0.0);

    install_certificate(&node, &new_authority);
    wait_until(|| {
        create_http_agent(Some(&new_authority), None)
            .get(format!("{}/healthz", service.url))
            .call()
            .map_err(|error| error.to_string())
    });
}

fn start_mutual_tls_service() -> (TestNode, ServiceProcess, CertificateAuthority) {
    let node = TestNode::with_gpus(1);
    let authority = CertificateAuthority::new("trusted");
    install_certificate(&node, &authority);
    node.write_file("ca.crt", authority.to_pem());
    let web_config = format!(
        "{TLS_CONFIG}  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n  min_version: TLS13\n"
    );
    let service = start_with_web_config(&node, &web_config, Some(&authority));
    wait_until_equal(|| service.fetch_path("/readyz"), (200, "ok\n".to_owned()));
    (node, service, authority)
}

#[test]
fn client_certificate_is_required_except_for_probes() {
    let (_node, mut service, authority) = start_mutual_tls_service();
    assert_eq!(
        ["/metrics", "/api/v1/gpus", "/", "/healthz"].map(|path| service.fetch_path(path).0),
        [403, 403, 403, 200]
    );

    let untrusted_agent = create_http_agent(
        Some(&authority),
        Some(&CertificateAuthority::new("untrusted").issue_loopback_certificate()),
    );
    assert!(untrusted_agent.get(format!("{}/metrics", service.url)).call().is_err());
    service.agent =
        create_http_agent(Some(&authority), Some(&authority.issue_loopback_certificate()));
    service.scrape_metrics().assert_values("gpu_up -> 1");
}

#[test]
fn client_ca_reload_applies_to_open_connections() {
    let (node, mut service, authority) = start_mutual_tls_service();
    service.agent =
        create_http_agent(Some(&authority), Some(&authority.issue_loopback_certificate()));
    assert_eq!(service.fetch_path("/metrics").0, 200);

    // The keep-alive connection stays authorized only while `ca.crt` contains its issuer.
    let next_authority_pem = CertificateAuthority::new("next").to_pem();
    node.write_file("ca.crt", authority.to_pem() + &next_authority_pem);
    service.wait_for_log("reloaded the web config");
    assert_eq!(service.fetch_path("/metrics").0, 200);
    node.write_file("ca.crt", next_authority_pem);
    wait_until_equal(|| service.fetch_path("/metrics").0, 403);
}

/// Starts a service with the user `Prom.eu-1`, the password `s3:cret` and one custom header.
fn start_basic_auth_service() -> (TestNode, ServiceProcess) {
    let node = TestNode::with_gpus(1);
    let headers = "http_server_config:\n  http2: false\n  headers:\n    X-Frame-Options: deny\n";
    let service = start_with_web_config(
        &node,
        &(format_basic_auth_config("Prom.eu-1", "s3:cret") + headers),
        None,
    );
    (node, service)
}

#[test]
fn password_is_required_except_for_probes() {
    let (_node, service) = start_basic_auth_service();
    assert_eq!(
        ["/metrics", "/api/v1/gpus", "/", "/healthz"].map(|path| service.fetch_path(path).0),
        [401, 401, 401, 200]
    );
    for _ in 0..2 {
        let credentials = [
            ("Prom.eu-1", "s3:cret"),
            ("Prom.eu-1", "invalid"),
            ("prom.eu-1", "s3:cret"),
            ("", ""),
        ];
        assert_eq!(
            credentials.map(|(name, password)| request_with_basic_auth(&service, name, password)),
            [200, 401, 401, 401]
        );
    }
}

#[test]
fn configured_header_is_added_to_response() {
    let (_node, service) = start_basic_auth_service();
    let request = service
        .agent
        .get(&service.url)
        .header("authorization", Authorization::basic("Prom.eu-1", "s3:cret").0.encode());
    assert_eq!(request.call().unwrap().headers()["x-frame-options"], "deny");
}

#[test]
fn password_change_revokes_old_password() {
    let (node, service) = start_basic_auth_service();
    assert_eq!(request_with_basic_auth(&service, "Prom.eu-1", "s3:cret"), 200);
    node.write_file("web.yml", format_basic_auth_config("Prom.eu-1", "new"));
    wait_until_equal(|| request_with_basic_auth(&service, "Prom.eu-1", "s3:cret"), 401);
    assert_eq!(request_with_basic_auth(&service, "Prom.eu-1", "new"), 200);
}

#[test]
fn reload_cannot_disable_authentication() {
    let (node, service) = start_basic_auth_service();
    assert_eq!(service.fetch_path("/metrics").0, 401);
    node.write_file("web.yml", "");
    service.wait_for_log("disabling authentication needs a restart");
    assert_eq!(service.fetch_path("/metrics").0, 401);
}

#[test]
fn invalid_password_flood_uses_one_thread() {
    let node = TestNode::with_gpus(1);
    let slow_user = format!("  slow: {}\n", bcrypt::hash("", 4).unwrap().replace("$04$", "$12$"));
    let service = start_with_web_config(
        &node,
        &(format_basic_auth_config("prometheus", "valid") + &slow_user),
        None,
    );
    assert_eq!(request_with_basic_auth(&service, "prometheus", "valid"), 200);
    wait_until_equal(|| service.fetch_path("/readyz").0, 200);
    let initial_thread_count = service.count_threads();
    let send_invalid_password = |attempt: u32| {
        let authorization = Authorization::basic("slow", &attempt.to_string()).0.encode();
        let mut stream = TcpStream::connect(service.get_address()).unwrap();
        write!(
            stream,
            "GET /metrics HTTP/1.1\r\nHost: x\r\nAuthorization: {}\r\n\r\n",
            authorization.to_str().unwrap()
        )
        .unwrap();
        stream
    };
    let _pending_requests: Vec<_> = (0..100).map(send_invalid_password).collect();
    let initial_poll_count = node.count_calls("nvmlDeviceGetPowerUsage");
    wait_until_equal(
        || {
            request_with_basic_auth(&service, "prometheus", "valid") == 200
                && node.count_calls("nvmlDeviceGetPowerUsage") > initial_poll_count + 10
        },
        true,
    );
    assert!(service.count_threads() <= initial_thread_count + 1);
    service.assert_clean_shutdown();
}

#[test]
fn invalid_web_config_is_rejected() {
    let node = TestNode::with_gpus(1);
    install_certificate(&node, &CertificateAuthority::new("trusted"));
    for (web_config, expected_error) in [
        (
            format!(
                "{TLS_CONFIG}  cipher_suites: [TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA]\n  max_version: TLS12"
            ),
            "cipher_suites has no supported suite",
        ),
        (
            format!("{TLS_CONFIG}  curve_preferences: [CurveP521]"),
            "curve_preferences has no supported curve",
        ),
        (
            format!("{TLS_CONFIG}  client_allowed_sans: [a]"),
            "client_allowed_sans requires a client_auth_type",
        ),
        (format!("{TLS_CONFIG}  max_version: TLS11"), "neither TLS12 nor TLS13"),
        (format!("{TLS_CONFIG}  client_auth_type: Verify"), "expected NoClientCert"),
        (format!("{TLS_CONFIG}  client_alowed_sans: [a]"), "client_alowed_sans"),
        (
            "tls_server_config:\n  client_auth_type: RequestClientCert".into(),
            "cert_file is missing",
        ),
        (format!("{TLS_CONFIG}  cipher_suites: [TLS_RSA_WITH_RC4_128_SHA]"), "invalid suite"),
        ("basic_auth_users:\n  alice: \"\"".into(), "is not a bcrypt hash"),
        (
            format!("{TLS_CONFIG}  client_ca_file: tls.crt"),
            "client_ca_file requires a client_auth_type",
        ),
        (TLS_CONFIG.replace("tls.key", "missing.key"), "missing.key"),
        (TLS_CONFIG.replace("tls.key", "tls.crt"), "no PEM private key"),
        ("rate_limit:\n  interval: 1s".into(), "rate_limit"),
        (
            "http_server_config:\n  headers: {X-Frame-Options: never}".into(),
            "expected deny or sameorigin",
        ),
        ("http_server_config:\n  headers: {Server: x}".into(), "unsupported header"),
        ("basic_auth_users:\n  alice: hunter2".into(), "is not a bcrypt hash"),
        (format_basic_auth_config("alice", "x").replace("$04$", "$20$"), "cost 20"),
    ] {
        node.write_file("web.yml", web_config);
        assert!(
            !node
                .run_command(&["--web.config.file", "web.yml"])
                .assert_failure(expected_error)
                .stderr
                .contains("hunter2")
        );
    }
}

#[test]
fn web_config_accepts_empty_and_ignored_keys() {
    let node = TestNode::with_gpus(1);
    install_certificate(&node, &CertificateAuthority::new("trusted"));
    for web_config in [
        "---\n# nothing\n".into(),
        "tls_server_config: {}\nhttp_server_config:\n  http2: true\n  headers:\nbasic_auth_users:\nrate_limit: {interval: 0}".into(),
        format!("{TLS_CONFIG}  client_auth_type: \"\"\n  client_ca_file: \"\"\n  client_allowed_sans: []\n  cipher_suites:"),
        format!("{TLS_CONFIG}  min_version: TLS10\n  client_auth_type: VerifyClientCertIfGiven\n  prefer_server_cipher_suites: true"),
    ] {
        node.write_file("web.yml", web_config);
        node.run_command(&["check-config", "--web.config.file", "web.yml"]).assert_success();
    }
}

#[test]
fn client_auth_type_selects_accepted_clients() {
    let node = TestNode::with_gpus(1);
    let trusted_authority = CertificateAuthority::new("trusted");
    let untrusted_authority = CertificateAuthority::new("untrusted");
    install_certificate(&node, &trusted_authority);
    let self_signed = TlsCredentials::create_self_signed(2999);
    let expired = TlsCredentials::create_self_signed(2001);
    node.write_file(
        "ca.crt",
        trusted_authority.to_pem() + &self_signed.certificate_pem + &expired.certificate_pem,
    );
    let clients = [
        trusted_authority.issue_certificate("prometheus.example"),
        trusted_authority.issue_certificate("*.example"),
        untrusted_authority.issue_certificate("prometheus.example"),
        self_signed,
        expired,
    ];
    const VERIFY_CLIENT_CONFIG: &str = "RequireAndVerifyClientCert\n  client_ca_file: ca.crt";
    // Each letter is the result for one client (y: accepted). The first has no certificate.
    for (settings, expected_results) in [
        ("RequestClientCert", "yyyyyy"),
        ("RequireAnyClientCert", "nyyyyy"),
        ("VerifyClientCertIfGiven\n  client_ca_file: ca.crt", "yyynyn"),
        (VERIFY_CLIENT_CONFIG, "nyynyn"),
        (
            &format!("{VERIFY_CLIENT_CONFIG}\n  client_allowed_sans: [other, prometheus.example]"),
            "nynnnn",
        ),
        ("RequireAndVerifyClientCert", "nnnnnn"),
    ] {
        let service = start_with_web_config(
            &node,
            &format!("{TLS_CONFIG}  client_auth_type: {settings}"),
            Some(&trusted_authority),
        );
        let is_accepted = |client| {
            create_http_agent(Some(&trusted_authority), client)
                .get(format!("{}/metrics", service.url))
                .call()
                .is_ok_and(|response| response.status() == 200)
        };
        let clients = [None].into_iter().chain(clients.iter().map(Some));
        assert_eq!(
            clients.map(|client| if is_accepted(client) { 'y' } else { 'n' }).collect::<String>(),
            expected_results,
            "{settings}"
        );
    }
}

#[test]
fn tls_block_without_certificate_serves_plain_http() {
    let mut node = TestNode::with_gpus(1);
    node.write_file("web.yml", "tls_server_config:\n  min_version: TLS13");
    let service = node.set_option("WEB__CONFIG_FILE", "web.yml").start_service(&[]);
    assert!(service.url.starts_with("http://"));
    service.wait_for_log("so TLS is off");
}

#[test]
fn web_config_error_has_no_password_hash() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("WEB__CONFIG_FILE", "web.yml");
    let secret = "c2FsdHNhbHRzYWx0c2FsdA".repeat(2);
    for users in
        ["\n  admin:\u{a0}HASH", " {admin:HASH}", "\n  a: b\n  admin:HASH: x", "\nadmin:HASH: x"]
    {
        let users = users.replace("HASH", &format!("$2y$10${secret}"));
        node.write_file("web.yml", format!("basic_auth_users:{users}"));
        let output = node.run_command(&["check-config"]).assert_failure("invalid web config");
        assert!(!output.stderr.contains(&secret), "{}", output.stderr);
    }
}

#[test]
fn handshake_uses_configured_suites_and_curves() {
    let node = TestNode::with_gpus(1);
    let authority = CertificateAuthority::new("trusted");
    install_certificate(&node, &authority);
    let suites = "[TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA, TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384]";
    let settings = format!(
        "{TLS_CONFIG}  max_version: TLS12\n  cipher_suites: {suites}\n  curve_preferences: [CurveP521, CurveP384]"
    );
    let service = start_with_web_config(&node, &settings, None);
    assert_eq!(
        authority.perform_handshake(service.get_address()),
        "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256 secp384r1"
    );
}

#[test]
fn rate_limit_exempts_probes() {
    let node = TestNode::with_gpus(1);
    let service = start_with_web_config(&node, "rate_limit: {interval: 1h, burst: 2}", None);
    assert_eq!(
        ["/metrics", "/", "/metrics", "/healthz"].map(|path| service.fetch_path(path).0),
        [200, 200, 429, 200]
    );
}

#[test]
fn stalled_reader_is_disconnected() {
    const TCP_ESTABLISHED: &str = "01";
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("WEB__READ_TIMEOUT", "1s").start_service(&["--demo=80"]);
    let mut stream = TcpStream::connect(service.get_address()).unwrap();
    stream.write_all(&b"GET /metrics HTTP/1.1\r\n\r\n".repeat(20)).unwrap();
    let port_suffix = format!(":{:04X}", stream.local_addr().unwrap().port());
    let mut max_queued_bytes = 0;
    wait_until(|| {
        let sockets = std::fs::read_to_string(service.get_proc_path("net/tcp")).unwrap();
        let mut fields = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let Some(socket_fields) =
            fields.find(|fields| fields[2].ends_with(&port_suffix) && fields[3] == TCP_ESTABLISHED)
        else {
            return Ok(());
        };
        max_queued_bytes =
            max_queued_bytes.max(u32::from_str_radix(&socket_fields[4][..8], 16).unwrap());
        Err(format!("the connection from {port_suffix} is still established"))
    });
    assert!(
        (1..400_000).contains(&max_queued_bytes),
        "the send queue peaked at {max_queued_bytes} bytes"
    );
}

#[test]
fn stalled_readers_do_not_block_gzip_responses() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("WEB__READ_TIMEOUT", "1h").start_service(&["--demo=80"]);
    let mut stalled_streams = Vec::new();
    while service.fetch_path("/metrics").0 == 200 {
        let mut stream = TcpStream::connect(service.get_address()).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        stalled_streams.push(stream);
        assert!(stalled_streams.len() < 100);
    }
    let gzip_request =
        service.agent.get(format!("{}/metrics", service.url)).header("accept-encoding", "gzip");
    assert_eq!(gzip_request.call().unwrap().status(), 200);
    drop(stalled_streams);
    crate::support::wait_until_equal(|| service.fetch_path("/metrics").0, 200);
}

fn read_response(mut stream: TcpStream) -> String {
    let mut response = Vec::new();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    if let Err(error) = stream.read_to_end(&mut response) {
        assert_eq!(
            error.kind(),
            std::io::ErrorKind::ConnectionReset,
            "expected the server to close the connection"
        );
    }
    String::from_utf8_lossy(&response).into()
}

#[test]
fn idle_clients_do_not_block_scrapes() {
    let mut node = TestNode::with_gpus(1);
    let service = node
        .set_option("WEB__MAX_CONNECTIONS", "8")
        .set_option("WEB__READ_TIMEOUT", "1h")
        .start_service(&[]);
    let open_idle_connection = |index: usize| {
        let mut stream = TcpStream::connect(service.get_address()).unwrap();
        stream
            .write_all(
                ["", "GET /metrics HT", "GET /metrics HTTP/1.1\r\n\r\n"][index % 3].as_bytes(),
            )
            .unwrap();
        stream
    };
    let _idle_connections: Vec<_> = (0..60).map(open_idle_connection).collect();
    assert_eq!(
        create_http_agent(None, None)
            .get(format!("{}/metrics", service.url))
            .call()
            .unwrap()
            .status(),
        200
    );
    let socket_count = service
        .list_file_descriptors()
        .iter()
        .filter(|target| target.starts_with("socket:"))
        .count();
    assert!(
        socket_count <= 8 + 6,
        "{socket_count} sockets are open, expected at most 8 connections and 6 for listeners and signals"
    );
}

#[test]
fn incomplete_request_times_out() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("WEB__READ_TIMEOUT", "1s").start_service(&[]);
    let mut stream = TcpStream::connect(service.get_address()).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost:").unwrap();
    assert_eq!(read_response(stream), "");
}

#[test]
fn oversized_headers_are_rejected() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    let send_padded_request = |byte_count| {
        service
            .agent
            .get(format!("{}/healthz", service.url))
            .header("x-padding", "x".repeat(byte_count))
            .call()
    };
    assert_eq!(send_padded_request(15_000).unwrap().status(), 200);
    assert!(!send_padded_request(40_000).is_ok_and(|response| response.status() != 431));
}

#[test]
fn half_closed_client_receives_response() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    for _ in 0..20 {
        let mut stream = TcpStream::connect(service.get_address()).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(read_response(stream).contains("gpu_up{"));
    }
}

#[test]
fn post_request_is_rejected() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    assert_eq!(
        service.agent.post(format!("{}/metrics", service.url)).send_empty().unwrap().status(),
        405
    );
}

#[test]
fn unknown_path_returns_not_found() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    assert_eq!(
        (service.fetch_path("/health").0, service.fetch_path("/../etc/passwd").0),
        (404, 404)
    );
}

#[test]
fn service_listens_on_ipv6_if_available() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("LISTEN", "[::1]:0");
    match std::net::TcpListener::bind("[::1]:0") {
        Ok(_) => node.start_service(&[]).scrape_metrics().assert_values("gpu_up -> 1"),
        Err(_) => drop(node.run_command(&[]).assert_failure("cannot listen on [::1]:0")),
    }
}
