//! Network namespaces with nothing but loopback, an S3 server in one, and links to it that count and can be cut.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use futures::{StreamExt, TryStreamExt};
use nix::sched::{CloneFlags, setns, unshare};
use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStoreExt, RetryConfig};
use tempfile::TempDir;

use super::{Host, Running, isolated};
use crate::support::processes::wait_until;
use crate::support::sample::succeed;
use crate::support::{folder, in_checkout, skip};

/// Where a host finds its link.
const S3: &str = "127.0.0.1:8333";
const SERVICES: [&str; 4] = ["s3", "master", "volume", "filer"];
const USER: [&str; 2] = ["tester", "not-a-secret"];
pub const URL: &str = "s3://fleet/vault";

#[derive(Clone)]
struct Network(Arc<File>);

impl Network {
    fn new() -> Option<Self> {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).ok()?;
            succeed(Command::new("ip").args(["link", "set", "lo", "up"]));
            Some(Self(File::open("/proc/thread-self/ns/net").unwrap().into()))
        };
        thread::spawn(make).join().unwrap()
    }

    /// Sockets and processes that `work` makes stay inside.
    fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || setns(&*self.0, CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }
}

pub struct Server {
    _process: Running,
    network: Network,
    home: TempDir,
    /// That of the first service. The others follow.
    port: u16,
}

impl Drop for Server {
    fn drop(&mut self) {
        for (service, port) in SERVICES.iter().zip(self.port..) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{}.sock", port + 10_000));
        }
        if thread::panicking() {
            let log = fs::read_to_string(self.home.path().join("log")).unwrap_or_default();
            log.lines()
                .filter(|line| line.starts_with(['W', 'E']))
                .take(20)
                .for_each(|line| eprintln!("{line}"));
        }
    }
}

impl Server {
    pub fn start() -> Option<Self> {
        let weed = in_checkout("target/seaweedfs/bin/weed");
        let Some(network) = Network::new().filter(|_| weed.exists()) else {
            skip("the S3 tests need root, and the SeaweedFS that scripts/test installs with micromamba");
            return None;
        };
        let home = folder();
        let identity = serde_json::json!({
            "name": "tests",
            "credentials": [{"accessKey": USER[0], "secretKey": USER[1]}],
            "actions": ["Admin", "Read", "List", "Write"],
        });
        fs::write(home.path().join("s3.json"), serde_json::json!({"identities": [identity]}).to_string())
            .unwrap();
        let mut command = Command::new(weed);
        command.current_dir(&home).env_clear().args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-master.peers=none",
        ]);
        command.args(["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"]);
        command.args(["-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"]);
        command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"]);
        // It names sockets in /tmp after its ports, so even in networks of their own two servers need different ones.
        // They, and gRPC's at 10,000 more, stay below those that the kernel gives to clients.
        let port = 2000 + 4 * (nix::unistd::gettid().as_raw() % 5000) as u16;
        command.args(SERVICES.iter().zip(port..).map(|(service, port)| format!("-{service}.port={port}")));
        let _process = network.within(|| Running::start(&mut command, &home.path().join("log")));
        let server = Self { _process, network, home, port };
        wait_until("SeaweedFS listens", || {
            thread::sleep(std::time::Duration::from_millis(100));
            server.network.within(|| TcpStream::connect(("127.0.0.1", port))).is_ok()
        });
        // The first object makes the bucket and a volume. That puts SeaweedFS 4.18 into a warm-up until it is 15 s old,
        // in which writes wait and make each other fail. So it is ready only when it has taken a second object.
        for what in ["SeaweedFS stores", "SeaweedFS has warmed up"] {
            wait_until(what, || server.put(vec![("probe".into(), vec![1])]).is_ok());
        }
        Some(server)
    }

    /// Writes objects below [`URL`], eight at a time.
    pub fn put(&self, objects: Vec<(String, Vec<u8>)>) -> object_store::Result<()> {
        #[expect(deprecated, reason = "it is the provider that ptfuzz is built with")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        self.network.within(|| {
            let builder =
                AmazonS3Builder::new().with_url(URL).with_endpoint(format!("http://127.0.0.1:{}", self.port));
            let builder = builder.with_access_key_id(USER[0]).with_secret_access_key(USER[1]);
            let store = builder
                .with_allow_http(true)
                .with_retry(RetryConfig { max_retries: 1, ..Default::default() })
                .build()?;
            let put = async |(path, bytes): (String, Vec<u8>)| {
                store.put(&format!("vault/{path}").into(), bytes.into()).await.map(drop)
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(futures::stream::iter(objects).map(put).buffer_unordered(8).try_collect())
        })
    }

    /// A network for one host, whose only way out is this link.
    pub fn link(&self) -> Link {
        let link = Link { network: Network::new().unwrap(), traffic: Arc::default() };
        let listener = link.network.within(|| TcpListener::bind(S3).unwrap());
        let (far_side, port, traffic) = (self.network.clone(), self.port, link.traffic.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = far_side.within(|| TcpStream::connect(("127.0.0.1", port))) else {
                    continue;
                };
                let (client, server, request) =
                    (Arc::new(client), Arc::new(server), Arc::<AtomicUsize>::default());
                for (from, to) in [(client.clone(), server.clone()), (server, client)] {
                    let (traffic, request) = (traffic.clone(), request.clone());
                    thread::spawn(move || traffic.relay(&from, &to, &request));
                }
            }
        });
        link
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    /// As in `PUT /fleet/vault/…`.
    pub line: String,
    /// In both directions, headers included.
    pub bytes: usize,
}

#[derive(Default)]
pub struct Traffic {
    pub is_cut: AtomicBool,
    pub dropped: AtomicUsize,
    requests: Mutex<Vec<Request>>,
}

impl Traffic {
    /// `request` is the index of the connection's latest.
    fn relay(&self, mut from: &TcpStream, mut to: &TcpStream, request: &AtomicUsize) {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            if self.is_cut.load(SeqCst) {
                self.dropped.fetch_add(1, SeqCst);
                break;
            }
            let (bytes, mut requests) = (&buffer[..len], self.requests.lock().unwrap());
            if let Some(end) = memchr::memmem::find(bytes, b" HTTP/1.1\r\n") {
                request.store(requests.len(), SeqCst);
                requests.push(Request { line: String::from_utf8_lossy(&bytes[..end]).into(), bytes: 0 });
            }
            requests[request.load(SeqCst)].bytes += len;
            drop(requests);
            if to.write_all(bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

pub struct Link {
    network: Network,
    pub traffic: Arc<Traffic>,
}

impl Link {
    /// Runs a command that names [`URL`].
    pub fn run<T: Send>(&self, command: &mut Command, launch: impl FnOnce(&mut Command) -> T + Send) -> T {
        isolated(command).env("AWS_ACCESS_KEY_ID", USER[0]).env("AWS_SECRET_ACCESS_KEY", USER[1]);
        command.env("AWS_ENDPOINT_URL", format!("http://{S3}"));
        self.network.within(|| launch(command))
    }

    pub fn start(&self, host: &Host) -> Running {
        let mut command = host.command(&["--sync", URL, "--sync-every", "0.2"]);
        self.run(&mut command, |command| Running::start(command, &host.beside("log")))
    }
}
