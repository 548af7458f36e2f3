//! Stores that misbehave, played by a socket on loopback, and where their credentials must not turn up.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use forksrv::SandboxKind;

use super::{Host, isolated, key};
use crate::support::command::Campaign;
use crate::support::kinds::under;

/// Every credential here has it.
const SECRET: &str = "HUSHH";
/// Crashes if the secret is anywhere that it can look.
const SPY: &str =
    "read line; (env; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ) | grep -qa 'HUSH[H]' && kill -SEGV $$";

/// A server that fails with `status` and quotes the request, as S3 does. Returns its endpoint.
fn tattler(status: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = [0; 8192];
            let len = client.read(&mut request).unwrap_or(0);
            let body =
                format!("<Error><Code>Quoted</Code>{}</Error>", String::from_utf8_lossy(&request[..len]));
            let _ = write!(
                client,
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    endpoint
}

#[test]
fn credentials_reach_no_log_no_file_and_no_target() {
    // In turn, as a spy under Landlock sees every process, and so the fuzzer's arguments.
    under(SandboxKind::Namespaces, |_| look_for_credentials("--env=A=HUSHH"));
    under(SandboxKind::Landlock, |_| look_for_credentials("-THUSHH"));
}

/// `leak` is an option that the spy does see.
fn look_for_credentials(leak: &str) {
    let (failing, denying) = (tattler("500 Oops"), tattler("403 Forbidden"));
    for (url, message) in [
        (
            format!("s3://id-HUSHH:a/HUSHH@fleet/p?endpoint={failing}&token=HUSHH-2"),
            "may not have reached s3://fleet/p;",
        ),
        (format!("s3://fleet/p?endpoint={denying}"), "check the bucket's name and the credentials"),
        ("az://fleet/p?sv=1&sig=HUSHH".into(), "check the bucket's name and the credentials"),
        (
            format!("gs://fleet/p?base_url={denying}&bearer_token=HUSHH"),
            "check the bucket's name and the credentials",
        ),
    ] {
        let campaign = Campaign::new(&["a"]);
        let options = ["--no-heap-check", "-E", "1", "-t", "20000", &format!("--sync={url}")];
        let mut command = campaign.command(&options, "/bin/sh".as_ref(), &["-c", SPY]);
        isolated(&mut command).envs([("AWS_ACCESS_KEY_ID", "HUSHH-3"), ("AWS_SECRET_ACCESS_KEY", "HUSHH-4")]);
        command.envs([("AZURE_STORAGE_ACCOUNT_NAME", "me"), ("AZURE_STORAGE_ENDPOINT", &denying)]);
        let output = command.env("GOOGLE_API_KEY", SECRET).output().unwrap();
        let said = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
        assert!(said.contains(message) && said.contains("Quoted") && !said.contains(SECRET), "{said}");
        assert_eq!((campaign.finds("queue").len(), campaign.finds("crashes").len()), (1, 0), "{said}");
        for file in walkdir::WalkDir::new(campaign.out()).into_iter().flatten() {
            let content = fs::read(file.path()).unwrap_or_default();
            assert!(!String::from_utf8_lossy(&content).contains(SECRET), "{file:?}");
        }
    }

    let campaign = Campaign::new(&["a"]);
    campaign.run(&["--no-heap-check", "-E", "1", "-t", "20000", leak], "/bin/sh".as_ref(), &["-c", SPY]);
    assert_eq!(campaign.finds("crashes").len(), 1);
}

#[test]
fn a_store_that_never_answers_holds_up_neither_the_campaign_nor_its_end() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("s3://name:word@fleet?endpoint=http://{}&timeout=1h", silent.local_addr().unwrap());
    let host = Host::new(&[&key(0)]);
    let output = isolated(&mut host.command(&["--sync", &url, "-E", "20000"])).output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("may not have reached")
    );
    assert!(host.0.count("execs_done") >= 20_000);
}
