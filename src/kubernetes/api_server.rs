//! A Kubernetes API client that uses the pod's in-cluster configuration and service account.

use std::{
    env, fs,
    io::{BufReader, Read},
    path::Path,
    time::Duration,
};

use anyhow::{Context, bail};
use serde_json::Value;
use ureq::{Agent, Body, RequestBuilder, http::Response, typestate::WithBody};

use crate::tls_client::{build_tls_config, parse_certificates};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct ApiServerClient {
    agent: Agent,
    url: String,
    /// The value of the `authorization` header.
    authorization: String,
}

impl ApiServerClient {
    /// Reads the credentials in `credentials_directory`. The kubelet rotates the token, so create a
    /// new client for each batch of requests.
    pub(crate) fn new(credentials_directory: &Path) -> anyhow::Result<Self> {
        let read_variable = |name| {
            env::var(name).map_err(|_| {
                anyhow::anyhow!(
                    "environment variable {name} is not set; Kubernetes sets it in every pod"
                )
            })
        };
        let host = read_variable("KUBERNETES_SERVICE_HOST")?;
        let port = read_variable("KUBERNETES_SERVICE_PORT")?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let read_credential = |name| {
            let path = credentials_directory.join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let roots = parse_certificates(read_credential("ca.crt")?.as_bytes())?;
        let config = Agent::config_builder()
            .tls_config(build_tls_config(roots, None))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(REQUEST_TIMEOUT));
        Ok(Self {
            agent: config.build().into(),
            url: format!("https://{host}:{port}"),
            authorization: format!("Bearer {}", read_credential("token")?.trim()),
        })
    }

    pub(crate) fn patch_resource(&self, path: &str, patch: &Value) -> anyhow::Result<Value> {
        let request = self.agent.patch(format!("{}{path}", self.url));
        self.send_request(request.content_type("application/strategic-merge-patch+json"), patch)
    }

    pub(crate) fn create_resource(&self, path: &str, object: &Value) -> anyhow::Result<Value> {
        self.send_request(
            self.agent.post(format!("{}{path}", self.url)).content_type("application/json"),
            object,
        )
    }

    /// Returns the body of a GET request, which the server may keep open for `duration`.
    pub(crate) fn open_stream(
        &self,
        path: &str,
        duration: Duration,
    ) -> anyhow::Result<impl Read + use<>> {
        let request = self.agent.get(format!("{}{path}", self.url));
        let request = request.config().timeout_global(Some(duration + REQUEST_TIMEOUT)).build();
        let response = request.header("authorization", &self.authorization).call()?;
        Ok(BufReader::new(get_successful_body(response)?.into_reader()))
    }

    fn send_request(
        &self,
        request: RequestBuilder<WithBody>,
        body: &Value,
    ) -> anyhow::Result<Value> {
        let response =
            request.header("authorization", &self.authorization).send(body.to_string())?;
        Ok(serde_json::from_slice(&get_successful_body(response)?.read_to_vec()?)?)
    }
}

fn get_successful_body(response: Response<Body>) -> anyhow::Result<Body> {
    let status = response.status();
    let mut body = response.into_body();
    if !status.is_success() {
        let details: Value = serde_json::from_slice(&body.read_to_vec()?).unwrap_or_default();
        bail!("the Kubernetes API server returned {status}: {}", details["message"]);
    }
    Ok(body)
}
