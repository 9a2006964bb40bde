//! `completions` and `man`.

use std::io;

use clap::CommandFactory;
use clap_mangen::Man;

use crate::cli::{args::Cli, output::write_stdout};

/// Line width of the subcommand help, in columns.
const MAN_PAGE_WIDTH: usize = 72;

pub(crate) fn print_completions(shell: clap_complete::Shell) -> io::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "gpuwarden", &mut script);
    write_stdout(script)
}

/// Prints a single man page that includes each subcommand's options, since subcommands have no
/// pages of their own.
pub(crate) fn print_man_page() -> io::Result<()> {
    let command = Cli::command();
    let mut page = Vec::new();
    let man = Man::new(command.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    page.extend(b".SH COMMANDS\n");
    for subcommand in command.get_subcommands() {
        let name = format!("gpuwarden {}", subcommand.get_name());
        let mut help =
            subcommand.clone().bin_name(&name).disable_help_flag(true).term_width(MAN_PAGE_WIDTH);
        let mut section = clap_mangen::roff::Roff::new();
        section
            .control("SS", [name.as_str()])
            .control("nf", [])
            .text([clap_mangen::roff::roman(help.render_help().to_string())])
            .control("fi", []);
        section.to_writer(&mut page)?;
    }
    man.render_extra_section(&mut page)?;
    write_stdout(page)
}
