//! Conversations as files: what the commands read, and what they save.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::command::{Campaign, files_in, ptfuzz};
use crate::support::daemons::has_namespaces;
use crate::support::folder;
use crate::support::sample::sample;

const LISTEN: [&str; 2] = ["--listen", "tcp:7"];
const SERVER: [&str; 2] = ["epoll", "tcp:7"];

fn tool(name: &str, input: &Path, output: &Path) -> Output {
    let mut command = ptfuzz();
    command.args([name, "-t", "60000", "-i"]).arg(input).arg("-o").arg(output).args(LISTEN);
    command.arg("--").arg(sample("server")).args(SERVER).output().unwrap()
}

#[test]
fn showmap_and_tmin_take_a_transcript_as_an_editor_saves_it() {
    if !has_namespaces() {
        return;
    }
    let home = folder();
    let (input, output) = (home.path().join("input"), home.path().join("output"));
    let text = "\u{feff}ptfuzz conversation\r\n\"HI there\" # greet\r\n\r\n \"peer\"\r\n\"\\x49D 7\\r\\n\"\r\n\"GO!\"\r\n";
    fs::write(&input, text).unwrap();
    assert_eq!(tool("showmap", &input, &output).status.code(), Some(2));
    assert!(tool("tmin", &input, &output).status.success());
    assert_eq!(fs::read_to_string(&output).unwrap(), "ptfuzz conversation\n\"HI\"\n\"ID\"\n\"GO\"\n");

    fs::write(&input, text.replace("\"peer\"", "peer")).unwrap();
    let said = String::from_utf8(tool("showmap", &input, &output).stderr).unwrap();
    assert!(said.contains("input:4: expected a message"), "{said}");
}

#[test]
fn a_campaign_trims_reorders_and_saves_whole_messages() {
    if !has_namespaces() {
        return;
    }
    let campaign = Campaign::new(&["ptfuzz conversation\n\"GO\"\n\"HI\"\n\"ID\"\n\"quit\"\n\"unheard\"\n"]);
    let options = [&LISTEN[..], &["-E", "3000"]].concat();
    campaign.finish(&options, &sample("server"), &SERVER);
    let text_of = |kind| String::from_utf8(campaign.finds(kind).remove(0)).unwrap();
    assert_eq!(text_of("queue"), "ptfuzz conversation\n\"GO\"\n\"HI\"\n\"ID\"\n\"quit\"\n");
    let crash = text_of("crashes");
    assert!(crash.starts_with("ptfuzz conversation\n") && crash.contains("\n\"GO"), "{crash}");
}

#[test]
fn without_a_sandbox_the_campaigns_daemon_makes_way_for_the_one_that_confirms() {
    let campaign = Campaign::new(&["ptfuzz conversation\n\"HI\"\n\"ID\"\n\"GO\"\n", "peer"]);
    let socket = campaign.out().with_file_name("s");
    let options = ["--no-sandbox", "--listen", "unix:s", "--activation", "systemd", "-E", "300"];
    let mut command = campaign.command(&options, &sample("server"), &["poll", "systemd"]);
    let output = command.current_dir(socket.parent().unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!((campaign.finds("crashes").len(), campaign.count("execs_done") >= 300), (1, true));
    assert!(!socket.exists());
}

/// A pcap file of datagrams to port 53, each from its client's port.
fn capture_of(datagrams: &[(u16, &str)]) -> Vec<u8> {
    let mut file = [0xa1b2_c3d4, 0x4_0002, 0, 0, 65535, 101].map(u32::to_le_bytes).concat();
    for (client, payload) in datagrams {
        let mut packet = Vec::new();
        let builder = etherparse::PacketBuilder::ipv4([1; 4], [2; 4], 9).udp(*client, 53);
        builder.write(&mut packet, payload.as_bytes()).unwrap();
        let len = packet.len() as u32;
        file.extend([[0, 0, len, len].map(u32::to_le_bytes).concat(), packet].concat());
    }
    file
}

#[test]
fn ctrl_c_on_a_live_capture_loses_no_seed() {
    let seeds = folder();
    let mut import = ptfuzz();
    import.args(["import", "-", "-o"]).arg(seeds.path()).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut import = import.spawn().unwrap();
    // More than a pipe holds, so that the import is under way when this returns.
    let capture = capture_of(&[(5000, &*"x".repeat(60_000)); 40]);
    import.stdin.as_mut().unwrap().write_all(&capture).unwrap();
    kill(Pid::from_raw(import.id() as i32), Signal::SIGINT).unwrap();
    assert!(import.wait().unwrap().success());
    assert_eq!(files_in(seeds.path()).len(), 1);
}

#[test]
fn import_writes_each_conversation_once_and_tells_of_a_cut_off_capture() {
    let file = capture_of(&[(5000, "a"), (6000, "a"), (5000, "b\n"), (6000, "b\n"), (7000, "lost")]);
    let home = folder();
    let (capture, seeds) = (home.path().join("capture"), home.path().join("seeds"));
    let import = |content: &[u8]| {
        fs::write(&capture, content).unwrap();
        let output = ptfuzz().arg("import").arg(&capture).arg("-o").arg(&seeds).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let (is_done, said) = import(b"GET / HTTP/1.0\r\n");
    assert!(!is_done && said.contains("no pcap or pcapng header") && !seeds.exists(), "{said}");
    let (is_done, said) = import(&file[..file.len() - 1]);
    assert!(is_done && said.contains("cut off") && said.contains("1 for udp:53"), "{said}");
    let saved: Vec<_> = files_in(&seeds).iter().map(|seed| fs::read_to_string(seed).unwrap()).collect();
    assert_eq!(saved, ["ptfuzz conversation\n\"a\"\n\"b\\n\"\n"]);
}
