//! Campaigns that share their finds: beside AFL++, through a folder, and through an S3 server.

mod beside_afl;
mod folder_store;
mod network;
mod s3;
mod secrets;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::write::GzEncoder;

use crate::support::command::{Campaign, files_in};
use crate::support::processes::{Running, wait_until};
use crate::support::sample::sample;

/// An input that opens one of the doors of `vault.c`.
fn key(number: usize) -> String {
    ["amber lantern", "Quiet Meadow", "7 copper owls", "violet/harbour", "SALT AND IRON"][number].into()
}

/// One that crashes it.
fn bomb(number: usize) -> String {
    ["broken compass", "Thin Ice 404", "falling:piano"][number].into()
}

/// A campaign on `vault.c`, which a test can make find any input at any time.
struct Host(Campaign);

impl Host {
    fn new(seeds: &[&str]) -> Self {
        let host = Self(Campaign::new(seeds));
        fs::create_dir(host.beside("given")).unwrap();
        host
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.0.out().with_file_name(name)
    }

    fn command(&self, options: &[&str]) -> Command {
        let given = self.beside("given");
        let options = [&["-t", "5000", "-F", given.to_str().unwrap()], options].concat();
        self.0.command(&options, &sample("vault"), &["@@"])
    }

    fn start(&self, options: &[&str]) -> Running {
        Running::start(&mut self.command(options), &self.beside("log"))
    }

    fn log(&self) -> String {
        fs::read_to_string(self.beside("log")).unwrap()
    }

    /// Has the running campaign save `input` on a shelf of `instance`.
    fn find(&self, instance: &str, shelf: &str, input: &str) {
        let file = self.beside("given").join("input");
        fs::write(&file, input).unwrap();
        wait_for(&self.0.out().join(instance).join(shelf), input);
        fs::remove_file(file).unwrap();
    }

    #[track_caller]
    fn wait_for(&self, shelf: &str, input: &str) -> String {
        wait_for(&self.0.out().join("default").join(shelf), input)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.beside("log")).unwrap_or_default());
        }
    }
}

/// Waits until a file in `folder` starts with `input`, and returns its name.
#[track_caller]
fn wait_for(folder: &Path, input: &str) -> String {
    let mut found = None;
    wait_until(&format!("{} holds \"{input}\"", folder.display()), || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        let files = if folder.exists() { files_in(folder) } else { Vec::new() };
        found =
            files.into_iter().find(|file| fs::read(file).is_ok_and(|it| it.starts_with(input.as_bytes())));
        found.is_some()
    });
    found.unwrap().file_name().unwrap().to_str().unwrap().into()
}

/// A batch of inputs, made from the manual's description.
fn pack(inputs: impl IntoIterator<Item = String>) -> Vec<u8> {
    let content: String = inputs.into_iter().map(|input| format!("queue {}\n{input}", input.len())).collect();
    let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(content.as_bytes()).and_then(|()| packer.finish()).unwrap()
}

/// The paths of a batch and of its marker.
fn paths_of(object: &[u8], generation: u64) -> [String; 2] {
    let digest = ring::digest::digest(&ring::digest::SHA256, object);
    let hash: String = digest.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    [format!("inputs/{hash}"), format!("log/{:014x}/{generation:016x}-inputs-{hash}", generation >> 8)]
}

/// Without the machine's own proxies and credentials.
fn isolated(command: &mut Command) -> &mut Command {
    command
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "XDG_CACHE_HOME" || name == "PATH"))
}
