//! The flags and variables of AFL++ that have no counterpart here, and what to say about each.
//!
//! Those that have one are ordinary options of their commands. `docs/afl.md` lists both kinds.

use std::env;

use clap::{Arg, ArgAction, ArgMatches, Command};
use tracing::{info, warn};

const NO_MODE: &str = "ptfuzz needs no mode for a binary without instrumentation";
const NO_TUNING: &str = "ptfuzz gives time to the entries and mutations that pay";
const COMPARISONS: &str = "ptfuzz solves comparisons in the target itself";

/// A flag that is accepted and ignored.
struct Harmless {
    flag: char,
    takes_value: bool,
    /// The tools that have it. `ptfuzz` stands for `afl-fuzz`.
    commands: &'static [&'static str],
    why: &'static str,
}

const FUZZ: &[&str] = &["ptfuzz"];
const ALL: &[&str] = &["ptfuzz", "showmap", "cmin", "tmin"];

const fn switch(flag: char, commands: &'static [&'static str], why: &'static str) -> Harmless {
    Harmless { flag, takes_value: false, commands, why }
}

const fn option(flag: char, commands: &'static [&'static str], why: &'static str) -> Harmless {
    Harmless { flag, takes_value: true, commands, why }
}

const HARMLESS: &[Harmless] = &[
    switch('Q', ALL, NO_MODE),
    switch('O', ALL, NO_MODE),
    switch('A', &["ptfuzz", "showmap", "tmin"], NO_MODE),
    option('c', FUZZ, COMPARISONS),
    option('l', FUZZ, COMPARISONS),
    option('w', FUZZ, "ptfuzz checks the heap of the target itself"),
    option('a', FUZZ, NO_TUNING),
    option('L', FUZZ, NO_TUNING),
    option('p', FUZZ, NO_TUNING),
    option('P', FUZZ, NO_TUNING),
    switch('d', FUZZ, NO_TUNING),
    switch('R', FUZZ, NO_TUNING),
    switch('u', FUZZ, NO_TUNING),
    switch('Z', FUZZ, NO_TUNING),
    switch('N', FUZZ, "the input file is never removed between runs"),
    switch('c', &["showmap"], "for a core dump, run the target itself"),
    option('T', &["cmin"], "one process runs the whole corpus"),
    option('l', &["tmin"], "cuts go down to one byte"),
];

/// Why a flag that would change the result is refused.
pub fn refusal_of(flag: &str) -> Option<&'static str> {
    Some(match flag {
        "-U" => "ptfuzz runs Linux programs, not Unicorn harnesses; to fuzz the program itself, leave it out",
        "-W" => "ptfuzz runs x86-64 Linux programs only, not Windows ones under Wine",
        "-X" | "-Y" => "ptfuzz runs programs, not Nyx machines; name the program itself and leave it out",
        "-B" => "AFL's bitmaps mean nothing here; to skip known coverage, pass the old queue to -i",
        _ => return None,
    })
}

fn id_of(flag: char) -> String {
    format!("afl-{flag}")
}

/// Adds the harmless flags, hidden, to `command` and its subcommands.
pub fn accept_flags(command: Command) -> Command {
    let name = command.get_name().to_owned();
    let args = HARMLESS.iter().filter(|harmless| harmless.commands.contains(&&*name)).map(|harmless| {
        let arg = Arg::new(&*id_of(harmless.flag).leak()).short(harmless.flag).hide(true);
        if harmless.takes_value {
            arg.action(ArgAction::Append)
                .allow_negative_numbers(true)
                .value_parser(clap::builder::ValueParser::os_string())
        } else {
            arg.action(ArgAction::Count)
        }
    });
    command.args(args).mut_subcommands(accept_flags)
}

/// Says what on the command line and in the environment has no effect.
pub fn note_ignored(matches: &ArgMatches) {
    let (name, matches) = matches.subcommand().unwrap_or(("ptfuzz", matches));
    for Harmless { flag, why, .. } in HARMLESS.iter().filter(|harmless| harmless.commands.contains(&name)) {
        if matches.value_source(&id_of(*flag)) == Some(clap::parser::ValueSource::CommandLine) {
            info!("ignoring -{flag}: {why}");
        }
    }
    if name != "ptfuzz" {
        return;
    }
    let mut names: Vec<String> = env::vars_os().map(|(name, _)| crate::text::path(name)).collect();
    names.sort();
    for name in names {
        match VARIABLES.iter().find(|(prefixes, _)| prefixes.iter().any(|prefix| name.starts_with(prefix))) {
            Some((_, Effect::AsExpected)) => {}
            Some((_, Effect::Needless(why))) => info!("ignoring {name}: {why}"),
            Some((_, Effect::Missed(why))) => warn!("ignoring {name}: {why}"),
            None if name.starts_with("AFL_") => info!("ignoring {name}: it has no meaning here"),
            None => {}
        }
    }
}

enum Effect {
    /// It is read, or it asks for what always happens.
    AsExpected,
    Needless(&'static str),
    /// The campaign will differ from what the user had in mind.
    Missed(&'static str),
}

/// By the start of the name. The first match counts.
const VARIABLES: &[(&[&str], Effect)] = &[
    (
        &[
            "AFL_BENCH_UNTIL_CRASH",
            "AFL_CMIN_",
            "AFL_CRASH_EXITCODE",
            "AFL_CUSTOM_MUTATOR_LIBRARY",
            "AFL_CUSTOM_MUTATOR_ONLY",
            "AFL_DISABLE_TRIM",
            "AFL_EXIT_ON_TIME",
            "AFL_HANG_TMOUT",
            "AFL_INPUT_LEN_M",
            "AFL_NO_COLO",
            "AFL_NO_UI",
            "AFL_PRELOAD",
            "AFL_TARGET_ENV",
            "AFL_TMIN_EXACT",
        ],
        Effect::AsExpected,
    ),
    (
        &[
            "AFL_AUTORESUME",
            "AFL_FAST_CAL",
            "AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES",
            "AFL_IGNORE_",
            "AFL_IMPORT_FIRST",
            "AFL_INST_LIBS",
            "AFL_MAP_SIZE",
            "AFL_PATH",
            "AFL_QUIET",
            "AFL_SKIP_",
            "AFL_TMPDIR",
            "AFL_TRY_AFFINITY",
        ],
        Effect::AsExpected,
    ),
    (
        &["AFL_ENTRYPOINT", "AFL_QEMU_PERSISTENT_", "AFL_QEMU_SNAPSHOT", "AFL_FRIDA_PERSISTENT_"],
        Effect::Needless(
            "runs start at the first touch of the input; --snapshot-at and --exit-at move the ends",
        ),
    ),
    (&["AFL_COMPCOV_LEVEL", "AFL_QEMU_COMPCOV", "AFL_CMPLOG_"], Effect::Needless(COMPARISONS)),
    (&["AFL_FINAL_SYNC"], Effect::Needless("ptfuzz sees its neighbours' finds at once")),
    (&["AFL_NO_SYNC"], Effect::Missed("give this campaign an output folder of its own")),
    (&["AFL_USE_QASAN"], Effect::Needless("ptfuzz checks the heap by default")),
    (&["AFL_NO_AFFINITY"], Effect::Needless("fuzzer and target always share one core; -b chooses it")),
    (&["AFL_NO_FORKSRV", "AFL_NO_SNAPSHOT"], Effect::Needless("every run is fresh; see --reset")),
    (
        &["AFL_QEMU_INST_RANGES", "AFL_QEMU_EXCLUDE_RANGES", "AFL_CODE_"],
        Effect::Missed("name modules with --cover"),
    ),
    (&["AFL_EXIT_WHEN_DONE"], Effect::Missed("to stop once finds dry up, pass --until-dry SECONDS")),
    (&["AFL_BENCH_JUST_ONE"], Effect::Missed("to run only the seeds, pass -E 1")),
    (&["AFL_PYTHON_MODULE"], Effect::Missed("a custom mutator has to be a shared library")),
    (&["AFL_SYNC_TIME"], Effect::Missed("the period is --sync-every SECONDS")),
    (&["AFL_STATSD"], Effect::Missed("for monitoring, poll ptfuzz status --json")),
    (&["QEMU_LD_PREFIX"], Effect::Missed("pass the folder to --rootfs")),
    (&["QEMU_SET_ENV"], Effect::Missed("pass each variable to --env")),
];

/// To AFL++, an empty variable is an unset one.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn forget_empty_variables() {
    for (name, value) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"AFL_") && value.is_empty() {
            // SAFETY: nothing else can be reading the environment.
            unsafe { env::remove_var(name) };
        }
    }
}
