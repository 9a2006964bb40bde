//! Runs the child process as the invoking user, forwards signals to it and returns its exit status.

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::Command,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use signal_hook::{consts::*, low_level::siginfo::Cause};

use super::sudo::{Environment, SudoUser};
use crate::{
    cli::pin::{Signals, get_pending_termination_signal},
    log::print_message,
};

const EXIT_CODE_NOT_EXECUTABLE: i32 = 126;
const EXIT_CODE_NOT_FOUND: i32 = 127;
const SIGNAL_EXIT_CODE_BASE: i32 = 128;
pub(crate) const EXIT_CODE_INTERRUPTED: i32 = SIGNAL_EXIT_CODE_BASE + SIGINT;

#[derive(Clone, Copy)]
pub(crate) struct ChildExit {
    /// Follows the shell convention: 126 or 127 if it could not start, and 128 + N for signal N.
    pub(crate) exit_code: i32,
    pub(crate) has_run: bool,
    /// Whether SIGINT terminated the child.
    pub(crate) is_interrupted: bool,
    /// The last termination signal that this process received, whatever the child did with it.
    received_signal: Option<i32>,
}

impl ChildExit {
    /// Returns the exit status for a signal that has asked this process to end, if there was one.
    pub(crate) fn get_signal_exit_code(&self) -> Option<i32> {
        self.received_signal.map(|signal| SIGNAL_EXIT_CODE_BASE + signal)
    }
}

#[allow(unsafe_code)]
pub(crate) fn run_child_process(
    argv: &[OsString],
    environment: &Environment,
    sudo_user: Option<SudoUser>,
    signals: &mut Signals,
) -> std::io::Result<ChildExit> {
    if let Some(signal) = get_pending_termination_signal(signals) {
        return Ok(ChildExit {
            exit_code: SIGNAL_EXIT_CODE_BASE + signal,
            has_run: false,
            is_interrupted: signal == SIGINT,
            received_signal: Some(signal),
        });
    }
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env_clear().envs(environment);
    if let Some(sudo_user) = sudo_user {
        // SAFETY: between fork and exec this makes three system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(sudo_user.drop_privileges()?)) };
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            print_message(&format!("cannot run {:?}: {error}", argv[0]));
            let exit_code = if error.kind() == ErrorKind::NotFound {
                EXIT_CODE_NOT_FOUND
            } else {
                EXIT_CODE_NOT_EXECUTABLE
            };
            return Ok(ChildExit {
                exit_code,
                has_run: false,
                is_interrupted: false,
                received_signal: None,
            });
        }
    };
    let mut received_signals = Vec::new();
    loop {
        if let Some(exit_status) = child.try_wait()? {
            let exit_code = exit_status
                .code()
                .unwrap_or_else(|| SIGNAL_EXIT_CODE_BASE + exit_status.signal().unwrap_or(0));
            received_signals.extend(signals.pending().map(|origin| origin.signal));
            let received_signal =
                received_signals.iter().copied().rfind(|signal| *signal != SIGCHLD);
            let is_interrupted = exit_status.signal() == Some(SIGINT)
                || (received_signals.contains(&SIGINT) && exit_code == EXIT_CODE_INTERRUPTED);
            return Ok(ChildExit { exit_code, has_run: true, is_interrupted, received_signal });
        }
        for origin in signals.wait() {
            received_signals.push(origin.signal);
            // The terminal has already sent this signal to the child's process group.
            let is_from_terminal =
                origin.cause == Cause::Kernel && [SIGINT, SIGQUIT].contains(&origin.signal);
            if origin.signal != SIGCHLD && !is_from_terminal {
                let _ =
                    kill(Pid::from_raw(child.id() as i32), Signal::try_from(origin.signal).ok());
            }
        }
    }
}
