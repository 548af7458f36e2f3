//! The examples at the end of each command's `--help`.

use clap::Command;

/// A command line, and what it does.
type Example = (&'static str, &'static str);

const EXAMPLES: &[(&str, &[Example])] = &[
    (
        "ptfuzz",
        &[
            ("ptfuzz readelf -a @@", "no seeds, until Ctrl-C; again to resume"),
            ("ptfuzz -i samples -o out -V 600 djpeg @@", "ten minutes from sample files"),
            ("ptfuzz --until-crash ./parser", "the input is stdin"),
            ("ptfuzz --listen tcp:8080 ./server", "a daemon"),
            ("ptfuzz --sync s3://bucket/jq jq .", "the same on every host of a fleet"),
            ("ptfuzz -V 300 --fail-on-bug ./parser @@", "in CI: status 2 for a new bug"),
        ],
    ),
    (
        "status",
        &[("ptfuzz status out", "a row for each instance"), ("ptfuzz status out --json", "for scripts")],
    ),
    (
        "triage",
        &[("ptfuzz triage out", "a report for each bug"), ("ptfuzz triage out --json", "for scripts")],
    ),
    (
        "replay",
        &[
            ("ptfuzz replay out/default/crashes/id:000000*", "with the campaign's target"),
            ("ptfuzz replay --gdb out/default/crashes/id:000000*", "in gdb"),
            ("ptfuzz replay odd.jpg -- djpeg @@", "any file"),
        ],
    ),
    (
        "cov",
        &[
            ("ptfuzz cov out", "writes out/default/coverage/index.html"),
            ("ptfuzz cov out -o report && genhtml -o lines report/coverage.info", "every source line"),
        ],
    ),
    (
        "showmap",
        &[
            ("ptfuzz showmap -o - readelf -a /bin/true", "the last file named is the input"),
            ("ptfuzz showmap -q -C -i corpus -o all djpeg @@", "the union over a folder"),
        ],
    ),
    (
        "cmin",
        &[
            ("ptfuzz cmin -i samples -o seeds djpeg @@", "before a campaign"),
            ("ptfuzz cmin -i out -o seeds", "a campaign's queue, with its target"),
        ],
    ),
    (
        "tmin",
        &[
            ("ptfuzz tmin -i crash.jpg -o small.jpg djpeg @@", "keep the bug"),
            ("ptfuzz tmin -i out/default/crashes/id:000000* -o small", "with the campaign's target"),
            ("ptfuzz tmin -H -t 200 -i slow -o small ./parser", "keep a hang"),
        ],
    ),
    (
        "import",
        &[
            ("ptfuzz import redis.pcap -o seeds", "a seed for each connection"),
            ("zcat all.pcapng.gz | ptfuzz import - -o seeds --port 53", "one server's"),
        ],
    ),
    (
        "tables",
        &[
            ("ptfuzz tables /usr/bin/xmllint", "with its libraries"),
            ("ptfuzz tables ./parser --json", "for scripts"),
        ],
    ),
    ("decode", &[("ptfuzz decode trace.bin --code parser@0x400000", "raw packets, and the code that ran")]),
    ("doctor", &[("ptfuzz doctor", "what works on this machine"), ("ptfuzz doctor --json", "for scripts")]),
    (
        "completions",
        &[
            ("ptfuzz completions bash > ~/.local/share/bash-completion/completions/ptfuzz", ""),
            ("ptfuzz completions fish > ~/.config/fish/completions/ptfuzz.fish", ""),
        ],
    ),
    (
        "manual",
        &[
            ("ptfuzz manual | man -l -", "read it"),
            ("ptfuzz manual > ~/.local/share/man/man1/ptfuzz.1", "install it"),
        ],
    ),
];

/// Puts their examples after the help of `command` and its subcommands.
pub fn add_examples(command: Command) -> Command {
    let command = command.mut_subcommands(add_examples);
    let Some((_, examples)) = EXAMPLES.iter().find(|(name, _)| *name == command.get_name()) else {
        return command;
    };
    let width = examples.iter().map(|(line, _)| line.len()).fold(0, usize::max);
    let mut text = command.get_after_help().map_or_default(|notes| format!("{notes}\n\n")) + "Examples:";
    for (line, purpose) in *examples {
        text += &if purpose.is_empty() {
            format!("\n  {line}")
        } else {
            format!("\n  {line:width$}  # {purpose}")
        };
    }
    command.after_help(text)
}

#[cfg(test)]
mod tests {
    use crate::cli::grammar;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let root = grammar();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().map_or_default(ToString::to_string);
            let examples: Vec<_> =
                help.lines().map(str::trim).filter(|line| line.starts_with("ptfuzz ")).collect();
            assert!(!examples.is_empty(), "{} has none in help.rs", command.get_name());
            for example in examples {
                let words = shlex::split(example.split(['>', '|', '&']).next().unwrap()).unwrap();
                let matches = grammar()
                    .try_get_matches_from(words)
                    .unwrap_or_else(|error| panic!("{example}: {error}"));
                assert_eq!(matches.subcommand_name().unwrap_or("ptfuzz"), command.get_name());
            }
        }
    }
}
