//! The recipes of `docs/daemons.md`, on Debian's packages.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use forksrv::{Native, Outcome, Reset, Target, Tracer};

use crate::support::command::{Campaign, files_in, ptfuzz};
use crate::support::daemons::{conversation, has_namespaces};
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, start};
use crate::support::sample::succeed;
use crate::support::{in_checkout, skip};

/// The messages of a seed, read without the product's parser.
fn messages_in(seed: &Path) -> Vec<Vec<u8>> {
    let unescape = |quoted: &str| {
        let plain = quoted.replace(r"\r", "\r").replace(r"\n", "\n");
        let mut parts = plain.split(r"\x");
        let mut bytes = parts.next().unwrap().as_bytes().to_vec();
        for (digits, rest) in parts.map(|part| part.split_at(2)) {
            bytes.push(u8::from_str_radix(digits, 16).unwrap());
            bytes.extend(rest.bytes());
        }
        bytes
    };
    let text = fs::read_to_string(seed).unwrap();
    text.lines().filter_map(|line| line.strip_prefix('"')?.split('"').next()).map(unescape).collect()
}

/// The host's files that are named after the daemon, and when each last changed.
fn traces_of(name: &str) -> Vec<(PathBuf, SystemTime)> {
    let places = ["/run", "/var/log", "/var/lib", "/var/cache"].into_iter();
    let all =
        places.flat_map(|place| walkdir::WalkDir::new(place).max_depth(2).sort_by_file_name()).flatten();
    all.filter(|entry| entry.path().to_string_lossy().contains(name))
        .map(|entry| (entry.path().to_owned(), entry.metadata().unwrap().modified().unwrap()))
        .collect()
}

/// `reply` is a part of what the seeds are answered with.
fn follow_recipe(package: &str, reply: &[u8]) {
    let manual = fs::read_to_string(in_checkout("docs/daemons.md")).unwrap();
    let row =
        manual.lines().find_map(|line| line.strip_prefix(&format!("| `{package}` | `ptfuzz "))).unwrap();
    let words: Vec<_> = row.trim_end_matches("` |").split(' ').collect();
    let ["-i", seeds, "--listen", listen, "--", program, arguments @ ..] = &words[..] else {
        panic!("{row}")
    };
    if !Path::new(program).exists() {
        return skip(&format!("{program} is missing; scripts/test installs it"));
    } else if !has_namespaces() {
        return;
    }
    let name = package.split('-').next().unwrap();
    let before = traces_of(name);

    let (args, listen) = (arguments.iter().map(Into::into).collect(), listen.parse().ok());
    let target = Target { program: program.into(), args, listen, ..Target::default() };
    let native = Native::new(&target).unwrap();
    let seeds: Vec<_> =
        files_in(&in_checkout(seeds)).iter().map(|seed| conversation(&messages_in(seed))).collect();
    let expected: Vec<_> =
        seeds.iter().map(|seed| native.run(seed, AMPLE_TIME, true).unwrap().replies).collect();
    assert!(
        expected.concat().windows(reply.len()).any(|part| part == reply),
        "{}",
        expected.concat().escape_ascii()
    );
    for tracer in [Tracer::Soft, Tracer::None] {
        let mut executor = start(&target, Mode { tracer, reset: Reset::Snapshot });
        for (seed, expected) in seeds.iter().zip(&expected).cycle().take(2 * seeds.len()) {
            assert_eq!(executor.run(seed, AMPLE_TIME).unwrap(), Outcome::Exited(0));
            assert_eq!(executor.replies().escape_ascii().to_string(), expected.escape_ascii().to_string());
        }
    }

    let campaign = Campaign::new(&[]);
    let mut command = ptfuzz();
    command.current_dir(in_checkout("")).args(["-s", "1", "-E", "3000", "-o"]).arg(campaign.out());
    succeed(command.args(&words));
    assert!(campaign.count("corpus_found") > 10 && campaign.finds("crashes").is_empty());
    assert!(campaign.stats()["stability"].trim_end_matches('%').parse::<f64>().unwrap() >= 95.0);
    assert_eq!(traces_of(name), before);
}

#[test]
fn dnsmasq() {
    follow_recipe("dnsmasq-base", b"\0\x04\xc0\0\x02\x07");
}

#[test]
fn lighttpd() {
    follow_recipe("lighttpd", b"404 Not Found");
}

#[test]
fn memcached() {
    follow_recipe("memcached", b"STORED\r\n42\r\n");
}

#[test]
fn redis() {
    follow_recipe("redis-server", b":42\r\n");
}

#[test]
fn mosquitto() {
    follow_recipe("mosquitto", b"\x30\x05\0\x01thi");
}

#[test]
fn nginx() {
    follow_recipe("nginx", b"404 Not Found");
}
