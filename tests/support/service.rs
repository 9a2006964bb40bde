//! A gpuwarden child process, with its log and an HTTP client.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::NamedTempFile;

use super::{Scrape, wait_until};

pub struct ServiceProcess {
    child: Child,
    log_file: NamedTempFile,
    pub url: String,
    pub agent: ureq::Agent,
}

fn parse_listen_url(log: &str) -> Result<String, String> {
    let url =
        log.split_once("listening on ").and_then(|(_, remainder)| remainder.split_once([' ', '"']));
    url.map(|(url, _)| url.to_owned()).ok_or(format!("no listen address in the log: {log}"))
}

impl ServiceProcess {
    /// Spawns `command` and waits until it logs its listen address.
    pub fn start_listening(command: Command) -> Self {
        let mut service = Self::spawn_command(command);
        service.url = wait_until(|| parse_listen_url(&service.read_log()));
        service
    }

    /// Wraps a service whose stderr the caller reads. `first_line` is the log line with the listen
    /// address.
    pub fn from_child(child: Child, first_line: &str) -> Self {
        let log_file = NamedTempFile::new().unwrap();
        let agent = super::tls::create_http_agent(None, None);
        Self { child, log_file, url: parse_listen_url(first_line).unwrap(), agent }
    }

    /// Waits until the first poll completes, whether or not `/readyz` then returns 200.
    pub fn wait_until_ready(self) -> Self {
        super::wait_until_equal(|| self.fetch_path("/readyz").1 != "starting\n", true);
        self
    }

    /// Spawns a long-running command without waiting for a listen address.
    pub fn spawn_command(mut command: Command) -> Self {
        let log_file = NamedTempFile::new().unwrap();
        let child =
            command.stdout(Stdio::null()).stderr(log_file.reopen().unwrap()).spawn().unwrap();
        Self {
            child,
            log_file,
            url: String::new(),
            agent: super::tls::create_http_agent(None, None),
        }
    }

    pub fn get_address(&self) -> &str {
        self.url.split_once("//").unwrap().1
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.log_file.path()).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(|| {
            Some(self.read_log())
                .filter(|log| !log.contains(text))
                .map_or(Ok(()), |log| Err(format!("expected {text:?} in the log:\n{log}")))
        });
    }

    pub fn fetch_path(&self, path: &str) -> (u16, String) {
        let mut response = self.agent.get(format!("{}{path}", self.url)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn scrape_metrics(&self) -> Scrape {
        Scrape::parse(self.fetch_path("/metrics").1)
    }

    pub fn fetch_gpus_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.fetch_path("/api/v1/gpus").1).unwrap()
    }

    /// Waits until the single series that matches `selector` equals `expected`. With `None`, waits
    /// until no series matches.
    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, expected: impl Into<Option<f64>>) -> Scrape {
        let expected = expected.into();
        wait_until(|| {
            let scrape = self.scrape_metrics();
            match scrape.get_value(selector) {
                actual if actual == expected => Ok(scrape),
                actual => Err(format!(
                    "expected {selector} to be {expected:?}, found {actual:?}\n{}",
                    self.read_log()
                )),
            }
        })
    }

    #[track_caller]
    pub fn wait_for_state(&self, gpu_index: u32, state: &str) -> Scrape {
        self.wait_for_metric(
            &format!("gpuwarden_enforcement_state gpu={gpu_index} state={state}"),
            1.0,
        )
    }

    /// Waits for `poll_count` more polls, summed over all GPUs. Use it before asserting that
    /// nothing changed. It waits for twice that count, because up to half of the polls are
    /// refreshes caused by its own scrapes.
    pub fn wait_for_polls(&self, poll_count: u32) -> Scrape {
        let get_poll_count = |scrape: &Scrape| {
            scrape.get_value("gpuwarden_polls_total group=activity").unwrap_or(0.0)
        };
        let target_count = get_poll_count(&self.scrape_metrics()) + f64::from(poll_count * 2);
        wait_until(|| {
            Some(self.scrape_metrics())
                .filter(|scrape| get_poll_count(scrape) >= target_count)
                .ok_or(format!("gpuwarden_polls_total is below {target_count}"))
        })
    }

    pub fn get_pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn get_proc_path(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.child.id())
    }

    pub fn count_threads(&self) -> usize {
        fs::read_dir(self.get_proc_path("task")).unwrap().count()
    }

    /// Returns the link target of each open file descriptor.
    pub fn list_file_descriptors(&self) -> Vec<String> {
        let links = fs::read_dir(self.get_proc_path("fd"))
            .unwrap()
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        links.map(|target| target.display().to_string()).collect()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill(self.get_pid(), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until(|| self.child.try_wait().unwrap().ok_or("the process has not exited".into()))
            .code()
    }

    /// Sends SIGTERM, asserts a clean exit, and returns the log.
    #[track_caller]
    pub fn assert_clean_shutdown(mut self) -> String {
        self.send_signal(Signal::SIGTERM);
        assert_eq!(self.wait_for_exit(), Some(0), "{}", self.read_log());
        self.read_log()
    }

    /// Sends SIGTERM, and asserts exit code 1 and a last log line that reports an unrestored GPU
    /// with `reason`.
    #[track_caller]
    pub fn assert_unrestored_shutdown(mut self, reason: &str) {
        self.send_signal(Signal::SIGTERM);
        assert_eq!(self.wait_for_exit(), Some(1), "{}", self.read_log());
        let log = self.read_log();
        assert!(
            log.lines().last().is_some_and(
                |line| line.contains("cannot restore the settings") && line.contains(reason)
            ),
            "{log}"
        );
    }

    /// Kills the process with SIGKILL, by dropping it.
    pub fn kill_process(self) {}
}

impl Drop for ServiceProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
