//! A full-screen view for `status --watch`. It fits the terminal, scrolls, and quits on a key.

use std::{
    io::{self, stdin},
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr},
};
use signal_hook::consts::TERM_SIGNALS;

use super::write_stdout;

/// Switches to the alternate screen, and disables line wrapping.
const ENTER_SEQUENCE: &str = "\x1b[?1049h\x1b[?7l";
const LEAVE_SEQUENCE: &str = "\x1b[?7h\x1b[?1049l";
const CLEAR_SEQUENCE: &str = "\x1b[H\x1b[2J";
const DEFAULT_ROW_COUNT: usize = 24;

/// Restores the terminal when it is dropped.
pub(crate) struct Screen {
    /// `None` if standard input is not a terminal, and no key is read.
    original_settings: Option<Termios>,
    is_terminated: Arc<AtomicBool>,
    first_line_index: usize,
}

impl Screen {
    pub(crate) fn open() -> io::Result<Self> {
        let is_terminated = Arc::<AtomicBool>::default();
        for signal in TERM_SIGNALS {
            signal_hook::flag::register(*signal, is_terminated.clone())?;
        }
        let original_settings = tcgetattr(stdin()).ok();
        if let Some(mut settings) = original_settings.clone() {
            settings.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
            tcsetattr(stdin(), SetArg::TCSANOW, &settings)?;
        }
        write_stdout(ENTER_SEQUENCE)?;
        Ok(Self { original_settings, is_terminated, first_line_index: 0 })
    }

    /// Shows `text` for `duration`. Returns false if the user quits.
    pub(crate) fn show_text(&mut self, text: &str, duration: Duration) -> io::Result<bool> {
        let deadline = Instant::now() + duration;
        let lines: Vec<_> = text.lines().collect();
        while let Some(timeout) = deadline.checked_duration_since(Instant::now()) {
            let page_size = self.draw_lines(&lines)?;
            let keys = self.read_keys(timeout)?;
            let offset = match keys.as_deref() {
                _ if self.is_terminated.load(Ordering::Relaxed) => return Ok(false),
                None => break,
                Some([] | [b'q' | b'Q', ..]) => return Ok(false),
                Some(b"j" | b"\x1b[B") => 1,
                Some(b"k" | b"\x1b[A") => -1,
                Some(b" " | b"\x1b[6~") => page_size.cast_signed(),
                Some(b"b" | b"\x1b[5~") => -page_size.cast_signed(),
                Some(_) => 0,
            };
            self.first_line_index = self.first_line_index.saturating_add_signed(offset);
        }
        Ok(true)
    }

    /// Draws the lines that fit above the footer, and returns how many can.
    fn draw_lines(&mut self, lines: &[&str]) -> io::Result<usize> {
        let row_count = terminal_size::terminal_size_of(io::stdout())
            .map_or(DEFAULT_ROW_COUNT, |(_, height)| height.0.into());
        let page_size = row_count.max(2) - 1;
        let start_index = self.first_line_index.min(lines.len().saturating_sub(page_size));
        let end_index = (start_index + page_size).min(lines.len());
        self.first_line_index = start_index;
        let footer = if lines.len() > page_size {
            format!("lines {}-{end_index} of {}; arrows scroll, ", start_index + 1, lines.len())
        } else {
            String::new()
        };
        let page = lines[start_index..end_index].join("\n");
        write_stdout(format!("{CLEAR_SEQUENCE}{page}\n{footer}q quits"))?;
        Ok(page_size)
    }

    /// Returns `None` after `timeout` or a signal, and no bytes if the terminal has closed.
    fn read_keys(&self, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        let input = stdin();
        let mut descriptors = Vec::from_iter(
            self.original_settings.iter().map(|_| PollFd::new(input.as_fd(), PollFlags::POLLIN)),
        );
        let timeout = PollTimeout::try_from(timeout).map_err(io::Error::other)?;
        if poll(&mut descriptors, timeout).unwrap_or(0) == 0 {
            return Ok(None);
        }
        let mut bytes = [0; 16];
        let byte_count = nix::unistd::read(&input, &mut bytes)?;
        Ok(Some(bytes[..byte_count].into()))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write_stdout(LEAVE_SEQUENCE);
        if let Some(settings) = &self.original_settings {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, settings);
        }
    }
}
