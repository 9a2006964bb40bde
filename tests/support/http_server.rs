//! A loopback HTTP server that passes each request to a callback, for the fake API server and OTLP
//! receiver.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::Arc,
    thread,
};

use tokio_rustls::rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::tls::{TlsCredentials, create_crypto_provider};

/// The start of a response whose body ends when the connection closes.
pub const OK_RESPONSE_HEAD: &str = "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n";

pub struct HttpRequest {
    /// The path and the query.
    pub target: String,
    /// By name, in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

fn read_request(stream: &mut impl Read) -> Option<HttpRequest> {
    let mut reader = BufReader::new(stream);
    let lines = (&mut reader).lines().map_while(Result::ok);
    let mut lines = lines.take_while(|line| !line.is_empty());
    let target = lines.next()?.split(' ').nth(1)?.to_owned();
    let parse_header = |line: String| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
    };
    let headers: BTreeMap<String, String> = lines.filter_map(parse_header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |text| text.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    Some(HttpRequest { target, headers, body })
}

/// Serves one request on each connection until the test process exits, and returns the port.
pub fn start_http_server(
    credentials: Option<&TlsCredentials>,
    handle_request: impl Fn(HttpRequest, &mut dyn Write) + Send + Sync + 'static,
) -> u16 {
    let tls_config = credentials.map(|credentials| {
        let chain =
            vec![CertificateDer::from_pem_slice(credentials.certificate_pem.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(credentials.key_pem.as_bytes()).unwrap();
        let builder = ServerConfig::builder_with_provider(create_crypto_provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        Arc::new(builder.with_single_cert(chain, key).unwrap())
    });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let handle_request = Arc::new(handle_request);
    thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let handle_request = handle_request.clone();
            let tls_config = tls_config.clone();
            thread::spawn(move || {
                let Some(tls_config) = tls_config else {
                    handle_request(read_request(&mut stream)?, &mut stream);
                    return Some(());
                };
                let mut stream =
                    StreamOwned::new(ServerConnection::new(tls_config).unwrap(), stream);
                handle_request(read_request(&mut stream)?, &mut stream);
                stream.conn.send_close_notify();
                stream.flush().ok()
            });
        }
    });
    port
}
