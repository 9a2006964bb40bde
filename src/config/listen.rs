//! Parses listen addresses in the syntax that Prometheus exporters use.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
};

use serde::Deserialize;

/// `HOST:PORT`, `[IPV6]:PORT`, or `:PORT` for every interface.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ListenAddress {
    host: String,
    port: u16,
}

impl ListenAddress {
    /// Returns the socket addresses to try to bind, in order.
    pub(crate) fn resolve_socket_addresses(&self) -> io::Result<Vec<SocketAddr>> {
        match self.host.trim_start_matches('[').trim_end_matches(']') {
            "" => Ok(vec![
                (Ipv6Addr::UNSPECIFIED, self.port).into(),
                (Ipv4Addr::UNSPECIFIED, self.port).into(),
            ]),
            host => Ok((host, self.port).to_socket_addrs()?.collect()),
        }
    }
}

impl Default for ListenAddress {
    fn default() -> Self {
        Self { host: "0.0.0.0".into(), port: 9400 }
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_host = |host: &str| {
            let is_ipv6 = host.ends_with(']') || host.parse::<Ipv6Addr>().is_ok();
            !host.contains('/') && (is_ipv6 || !host.contains(':'))
        };
        let parts = text.trim().rsplit_once(':').filter(|(host, _)| is_host(host));
        parts
            .and_then(|(host, port)| Some(Self { host: host.into(), port: port.parse().ok()? }))
            .ok_or_else(|| {
                format!("{text:?} is not an address such as 127.0.0.1:9400, [::1]:9400 or :9400")
            })
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_address(text: &str) -> Result<Vec<String>, String> {
        let addresses =
            ListenAddress::try_from(text.to_owned())?.resolve_socket_addresses().unwrap();
        Ok(addresses.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn bare_port_binds_every_interface() {
        assert_eq!(resolve_address(":9400").unwrap(), ["[::]:9400", "0.0.0.0:9400"]);
    }

    #[test]
    fn ipv6_address_brackets_are_optional() {
        assert_eq!(resolve_address("::1:80").unwrap(), ["[::1]:80"]);
        assert_eq!(resolve_address("[::1]:80").unwrap(), ["[::1]:80"]);
    }

    #[test]
    fn malformed_address_is_rejected() {
        for text in
            ["9400", "127.0.0.1", "127.0.0.1:99999", "http://127.0.0.1:9400", "[::1]", "::1"]
        {
            assert!(resolve_address(text).is_err(), "{text}");
        }
    }
}
