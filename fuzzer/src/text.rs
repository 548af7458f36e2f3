//! Turns untrusted bytes and plain numbers into text for people.

pub use forksrv::printable_path as path;

/// Lines of text that cannot steer a terminal.
pub fn printable(bytes: &[u8]) -> String {
    bytes.split(|&byte| byte == b'\n').map(forksrv::printable).collect::<Vec<_>>().join("\n")
}

/// `SIGSEGV` for 11. Zero is a crash without a signal.
pub fn signal(number: i32) -> String {
    match nix::sys::signal::Signal::try_from(number) {
        _ if number == 0 => "a fatal exit".into(),
        Ok(signal) => signal.as_str().to_owned(),
        Err(_) => format!("signal {number}"),
    }
}
