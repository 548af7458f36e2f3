//! `ptfuzz manual` and `ptfuzz completions`: the command line, described for `man` and for shells.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: Shell,
}

pub fn completions(args: &CompletionArgs, mut grammar: Command) -> Result<ExitCode> {
    // Writing straight to a closed pipe would panic.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut grammar, "ptfuzz", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// One page for all the commands.
pub fn manual(mut grammar: Command) -> Result<ExitCode> {
    grammar = grammar.disable_help_subcommand(true);
    grammar.build();
    let mut page = Vec::new();
    let man = Man::new(grammar.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    describe(&grammar, &mut page)?;
    for command in grammar.get_subcommands() {
        let title = format!("ptfuzz {}", command.get_name()).to_uppercase();
        Roff::new().control("SH", [&*title]).to_writer(&mut page)?;
        let mut sections = Vec::new();
        describe(command, &mut sections)?;
        page.extend(String::from_utf8(sections)?.replace("\n.SH ", "\n.SS ").as_bytes());
    }
    io::stdout().write_all(&page)?;
    Ok(ExitCode::SUCCESS)
}

fn describe(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let man = Man::new(command.clone());
    let usage = command.clone().render_usage().to_string();
    verbatim("SYNOPSIS", usage.trim_start_matches("Usage:").lines().map(str::trim), page)?;
    man.render_description_section(page)?;
    man.render_options_section(page)?;
    verbatim("NOTES", command.get_after_help().map_or_default(ToString::to_string).lines(), page)
}

/// A section that keeps its lines, which the crate would run together.
fn verbatim<'a>(title: &str, lines: impl Iterator<Item = &'a str>, page: &mut Vec<u8>) -> io::Result<()> {
    let mut section = Roff::new();
    section.control("SH", [title]).control("nf", []);
    for line in lines {
        section.text([roman(line)]);
    }
    section.control("fi", []).to_writer(page)
}
