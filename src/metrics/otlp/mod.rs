//! Pushes the metrics to an OTLP receiver over HTTP.
//!
//! One thread makes one request at a time, so a slow receiver delays only the next push. Nothing is
//! queued or retried, since every push has the current gauges and the cumulative counters.

mod request;
mod settings;

use std::{
    io::Write,
    net::Ipv4Addr,
    time::{Instant, UNIX_EPOCH},
};

use anyhow::ensure;
use flate2::{Compression, write::GzEncoder};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use prost::Message;
use request::{RequestBuilder, SeriesIndex};
pub(crate) use settings::OtlpSettings;

use super::MetricsEncoder;
use crate::{
    collector::{Collector, RefreshClient},
    time::read_timestamp,
};

const MAX_RESPONSE_BYTES: u64 = 64 << 10;

/// Never returns.
pub(crate) fn push_periodically(
    collector: &Collector,
    encoder: &MetricsEncoder,
    settings: &OtlpSettings,
) {
    collector.wait_until_ready();
    let mut start_unix_nanoseconds = None;
    let mut pushed_series = SeriesIndex::new();
    let mut was_up = true;
    loop {
        let push_time = Instant::now();
        let scrape_time = read_timestamp().since_boot;
        collector.refresh_for_push();
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let start_time = *start_unix_nanoseconds.get_or_insert(now);
        let mut builder = RequestBuilder::new(start_time, now, pushed_series.clone());
        let snapshot = collector.take_current_snapshot(RefreshClient::Scraper);
        encoder.for_each_family(&snapshot, |family| builder.add_family(&family));
        let (request, series) = builder.build_request(&settings.resource_attributes);
        let result = send_request(settings, request.encode_to_vec());
        drop((snapshot, request));

        let endpoint = settings.format_endpoint();
        match &result {
            Ok(()) if !was_up => tracing::info!(endpoint, "OTLP pushes succeed again"),
            Err(error) if was_up => tracing::warn!(endpoint, "cannot push with OTLP: {error:#}"),
            _ => {}
        }
        was_up = result.is_ok();
        if was_up {
            pushed_series = series;
            // The receiver counts as a scraper, under an address that no client has.
            collector.scrape_log.lock().record_scrape(Ipv4Addr::UNSPECIFIED.into(), scrape_time);
        }
        collector.store.update_service(|service| service.is_otlp_up = Some(was_up));
        std::thread::sleep(settings.interval.saturating_sub(push_time.elapsed()));
    }
}

fn send_request(settings: &OtlpSettings, mut body: Vec<u8>) -> anyhow::Result<()> {
    let mut request = settings.agent.post(&settings.url).content_type("application/x-protobuf");
    for (name, value) in &settings.headers {
        request = request.header(name, value);
    }
    if settings.use_gzip {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&body)?;
        body = encoder.finish()?;
        request = request.header("content-encoding", "gzip");
    }
    let mut response = request.send(&body)?;
    let status = response.status();
    let bytes = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec()?;
    let format_excerpt = || String::from_utf8_lossy(&bytes).chars().take(200).collect::<String>();
    ensure!(status.is_success(), "the receiver returned {status}: {:?}", format_excerpt());
    // A login page can have status 200.
    let is_page = response.body().mime_type() == Some("text/html") && !bytes.is_empty();
    ensure!(!is_page, "the receiver returned a web page: {:?}", format_excerpt());
    let details = ExportMetricsServiceResponse::decode(&*bytes).unwrap_or_default();
    let rejection = details.partial_success.unwrap_or_default();
    ensure!(
        rejection.rejected_data_points == 0,
        "the receiver rejected {} points: {:?}",
        rejection.rejected_data_points,
        rejection.error_message
    );
    Ok(())
}
