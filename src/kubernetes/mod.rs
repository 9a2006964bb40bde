//! The Kubernetes integration: pod allocations from the kubelet, pod labels, and the Node condition.

mod api_server;
mod kubelet;
pub(crate) mod kubelet_poller;
pub(crate) mod node_condition;
pub(crate) mod pod_watcher;

pub(crate) use kubelet::{AssignmentList, KubeletClient};
