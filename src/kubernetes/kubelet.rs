//! The kubelet's pod-resources API: the `List` call of `v1.PodResourcesLister`.

use std::time::Duration;

use anyhow::Context;
use tonic::{
    client::Grpc,
    transport::{Channel, Endpoint},
};

use crate::{
    accounting::{DeviceAssignment, WorkloadOwner, device_id::CLAIM_PREFIX},
    config::WorkloadsConfig,
};

/// The kubelet's maximum gRPC message size.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

// Only the fields in use are declared; the decoder skips the others.
#[derive(prost::Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(prost::Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(prost::Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
    #[prost(message, repeated, tag = "5")]
    claims: Vec<DynamicResource>,
}

#[derive(prost::Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(prost::Message)]
struct DynamicResource {
    #[prost(message, repeated, tag = "4")]
    devices: Vec<ClaimResource>,
}

#[derive(prost::Message)]
struct ClaimResource {
    #[prost(message, repeated, tag = "1")]
    cdi_devices: Vec<CdiDevice>,
    #[prost(string, tag = "2")]
    driver: String,
    #[prost(string, tag = "4")]
    name: String,
}

#[derive(prost::Message)]
struct CdiDevice {
    /// `<vendor>/<class>=<device>`.
    #[prost(string, tag = "1")]
    name: String,
}

impl ClaimResource {
    /// Returns pairs of resource name and device ID. Older kubelets report only CDI names.
    fn into_device_ids(self) -> Vec<(String, String)> {
        if !self.name.is_empty() {
            return vec![(format!("{CLAIM_PREFIX}{}", self.driver), self.name)];
        }
        let cdi_names = self.cdi_devices.iter().filter_map(|cdi| cdi.name.split_once('='));
        cdi_names
            .map(|(kind, device_id)| (format!("{CLAIM_PREFIX}{kind}"), device_id.into()))
            .collect()
    }
}

pub(crate) struct AssignmentList {
    /// The devices of every container on the node, sorted.
    pub(crate) assignments: Vec<DeviceAssignment>,
    pub(crate) has_pods: bool,
}

pub(crate) struct KubeletClient {
    settings: WorkloadsConfig,
    /// Dropped after a failure, since a restarted kubelet creates a new socket.
    connection: Option<Grpc<Channel>>,
}

impl KubeletClient {
    pub(crate) fn new(settings: &WorkloadsConfig) -> Self {
        Self { settings: settings.clone(), connection: None }
    }

    pub(crate) async fn fetch_assignments(&mut self) -> anyhow::Result<AssignmentList> {
        let response =
            tokio::time::timeout(REQUEST_TIMEOUT, self.list_pod_resources()).await.with_context(
                || format!("kubelet List request timed out after {REQUEST_TIMEOUT:?}"),
            )??;
        let mut assignments = Vec::new();
        let has_pods = !response.pods.is_empty();
        for PodResources { name: pod, namespace, containers } in response.pods {
            // Ignore claims from `system_namespaces`: a monitoring agent claims every GPU, and the
            // response does not mark its access as monitoring only.
            let is_user_namespace = !self.settings.system_namespaces.contains(&namespace);
            for ContainerResources { name: container, devices, claims } in containers {
                let owner = WorkloadOwner {
                    namespace: namespace.clone(),
                    pod: pod.clone(),
                    container,
                    ..WorkloadOwner::default()
                };
                let plugin_devices =
                    devices.into_iter().flat_map(|ContainerDevices { resource, ids }| {
                        ids.into_iter().map(move |id| (resource.clone(), id))
                    });
                let claims = if is_user_namespace { claims } else { Vec::new() };
                let claimed_devices = claims
                    .into_iter()
                    .flat_map(|claim| claim.devices)
                    .flat_map(ClaimResource::into_device_ids);
                let build_assignment = |(resource, device_id)| DeviceAssignment {
                    owner: owner.clone(),
                    resource,
                    device_id,
                };
                assignments.extend(plugin_devices.chain(claimed_devices).map(build_assignment));
            }
        }
        // The kubelet's response order is nondeterministic.
        assignments.sort();
        Ok(AssignmentList { assignments, has_pods })
    }

    async fn list_pod_resources(&mut self) -> anyhow::Result<ListResponse> {
        let mut client = match self.connection.take() {
            Some(client) => client,
            None => {
                let endpoint = Endpoint::from_shared(format!(
                    "unix:{}",
                    self.settings.kubelet_socket.display()
                ))?;
                Grpc::new(endpoint.connect().await?).max_decoding_message_size(MAX_RESPONSE_BYTES)
            }
        };
        client.ready().await?;
        let method = "/v1.PodResourcesLister/List".parse()?;
        let response = client
            .unary(tonic::Request::new(()), method, tonic_prost::ProstCodec::default())
            .await?;
        self.connection = Some(client);
        Ok(response.into_inner())
    }
}
