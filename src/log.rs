//! Writes logs to standard error, as text or JSON, from a dedicated thread.
//!
//! Invariant 4: if the reader of standard error stalls, lines are dropped and no caller blocks.

use std::{
    io::Write,
    sync::{OnceLock, mpsc},
    time::Duration,
};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::config::{LogConfig, LogFormat, LogLevel};

const MAX_QUEUED_LINES: usize = 2048;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

struct LogQueue {
    writer: NonBlocking,
    guard: Mutex<Option<WorkerGuard>>,
    is_json: bool,
}

static LOG_QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// Starts the log thread. With `is_quiet`, which is for commands that print their own results,
/// logging is enabled only if `log.level` is `debug`.
pub(crate) fn init_logging(config: &LogConfig, is_quiet: bool) {
    let level = match config.level {
        LogLevel::Debug => LevelFilter::DEBUG,
        _ if is_quiet => return,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Error => LevelFilter::ERROR,
    };
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_QUEUED_LINES)
        .thread_name("log")
        .finish(std::io::stderr());
    let layer =
        fmt::layer().with_writer(writer.clone()).with_target(false).log_internal_errors(false);
    let layer = match config.format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(layer.with_filter(Targets::new().with_target("gpuwarden", level)))
        .init();
    let is_json = config.format == LogFormat::Json && !is_quiet;
    LOG_QUEUE.get_or_init(|| LogQueue { writer, guard: Mutex::new(Some(guard)), is_json });
}

pub(crate) fn get_dropped_line_count() -> usize {
    LOG_QUEUE.get().map_or(0, |queue| queue.writer.error_counter().dropped_lines())
}

/// Prints `line` to standard error as a single line, regardless of `log.level`.
pub(crate) fn print_message(line: &str) {
    let line = format!("gpuwarden: {}\n", escape_control_characters(line));
    // Ignore write errors, so that a closed terminal does not abort the command.
    let _ = match LOG_QUEUE.get() {
        Some(queue) => queue.writer.clone().write_all(line.as_bytes()),
        None => std::io::stderr().write_all(line.as_bytes()),
    };
}

/// Reports the error that ends the process.
pub(crate) fn report_fatal_error(error: &anyhow::Error) {
    if LOG_QUEUE.get().is_some_and(|queue| queue.is_json) {
        tracing::error!("{error:#}");
    } else {
        print_message(&format!("{error:#}"));
    }
}

/// Waits up to `FLUSH_TIMEOUT` for the queued lines to be written, before the process exits.
pub(crate) fn flush_logs() {
    let Some(guard) = LOG_QUEUE.get().and_then(|queue| queue.guard.lock().take()) else { return };
    // Dropping the guard can itself write to the stalled stream.
    let (flush_sender, flush_receiver) = mpsc::channel::<()>();
    if std::thread::Builder::new().spawn(move || drop((guard, flush_sender))).is_ok() {
        let _ = flush_receiver.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Escapes control characters, so that text from a driver or a file cannot inject terminal escape
/// sequences or line breaks, or reorder the text around it.
pub(crate) fn escape_control_characters(text: &str) -> String {
    // These are the bidirectional controls, and the line and paragraph separators.
    let is_control = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .flat_map(|c| if is_control(c) { c.escape_default().collect() } else { vec![c] })
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_and_bidirectional_characters_are_escaped() {
        let escaped = super::escape_control_characters("é\u{202e}a\x1b\n");
        assert_eq!(escaped, r"é\u{202e}a\u{1b}\n");
    }
}
