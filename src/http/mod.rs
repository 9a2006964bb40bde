//! The read-only HTTP interface.

mod api;
mod cache;
mod passwords;
mod routes;
mod server;
mod timeline;
mod web_config;

pub(crate) use api::encode_node_json;
pub(crate) use routes::HttpState;
pub(crate) use server::{bind_listener, serve_http};
pub(crate) use web_config::WebSecurity;
