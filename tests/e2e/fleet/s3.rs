//! `--sync` with a real S3 server.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::network::{Link, Request, Server, URL};
use super::{Host, bomb, key, pack, paths_of};
use crate::support::command::ptfuzz;
use crate::support::processes::wait_until;

/// Keeps the store cut off for this many seconds more.
const CUT_SECONDS: &str = "PTFUZZ_TEST_CUT";

fn count(requests: &[Request], start: &str) -> usize {
    requests.iter().filter(|request| request.line.starts_with(start)).count()
}

#[test]
fn three_hosts_agree_and_lose_nothing_to_a_kill_and_a_cut() {
    let Some(server) = Server::start() else { return };
    let hosts = [0, 1, 2].map(|number| (Host::new(&["dull", &key(number)]), server.link()));
    let [first, second, third] = hosts.each_ref().map(|(host, link)| link.start(host));
    hosts[0].0.find("default", "queue", &key(3));
    for (host, _) in &hosts {
        (0..4).for_each(|number| _ = host.wait_for("queue", &key(number)));
    }

    for (number, (host, link)) in hosts.iter().enumerate() {
        link.traffic.is_cut.store(true, SeqCst);
        host.find("default", "crashes", &bomb(number));
    }
    hosts[2].0.find("default", "queue", &key(4));
    for (host, link) in &hosts {
        wait_until("the cut is noticed", || {
            link.traffic.dropped.load(SeqCst) > 0 && host.log().contains("cannot sync")
        });
    }
    drop(third);
    std::thread::sleep(Duration::from_secs(std::env::var(CUT_SECONDS).map_or(0, |it| it.parse().unwrap())));
    hosts.iter().for_each(|(_, link)| link.traffic.is_cut.store(false, SeqCst));
    hosts[0].0.wait_for("crashes", &bomb(1));
    hosts[1].0.wait_for("crashes", &bomb(0));

    let third = hosts[2].1.start(&hosts[2].0);
    for (host, _) in &hosts {
        (0..3).for_each(|number| _ = host.wait_for("crashes", &bomb(number)));
        host.wait_for("queue", &key(4));
    }
    [first, second].into_iter().for_each(|running| running.stop());
    let status = || {
        let output = hosts[0].1.run(ptfuzz().args(["status", "--json", URL]), |it| it.output().unwrap());
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    };
    wait_until("one host is running", || status()["total"]["running"] == 1);
    third.stop();
    let status = status();
    assert_eq!(status["instances"].as_array().unwrap().len(), 3);
    assert_eq!([&status["total"]["running"], &status["total"]["crashes"]], [0, 3]);
    for (host, link) in &hosts {
        assert_eq!(host.0.count("edges_found"), hosts[0].0.0.count("edges_found"));
        assert_eq!(count(&link.traffic.requests(), "PUT /fleet/vault/findings/"), 1);
    }
}

/// The requests that `action` and the next few syncs cause, but for statistics.
fn cost_of(what: &str, link: &Link, action: impl FnOnce()) -> Vec<Request> {
    let before = link.traffic.requests().len();
    action();
    let done = link.traffic.requests().len();
    wait_until("the host is idle again", || count(&link.traffic.requests()[done..], "GET /fleet?") > 4);
    let mut requests = link.traffic.requests().split_off(before);
    // The last may be under way.
    requests.pop();
    println!("{what}:");
    for start in [
        "GET /fleet?",
        "GET /fleet/",
        "PUT /fleet/vault/inputs",
        "PUT /fleet/vault/log",
        "PUT /fleet/vault/hosts",
    ] {
        let bytes: usize = requests.iter().filter(|it| it.line.starts_with(start)).map(|it| it.bytes).sum();
        println!("  {start:<24} {:>4} requests {bytes:>8} bytes", count(&requests, start));
    }
    requests.retain(|request| !request.line.contains("/hosts/"));
    requests
}

#[test]
fn a_sync_costs_only_what_is_new_among_100_000_inputs() {
    let Some(server) = Server::start() else { return };
    let input = |number: u64| if number == 99_999 { key(0) } else { format!("input {:x}", number.pow(3)) };
    let batches: Vec<_> = (0..100).map(|batch| pack((0..1000).map(|at| input(1000 * batch + at)))).collect();
    // Each is announced eleven times, which makes the first listing longer than a page.
    let markers = (0..1100).map(|at| (paths_of(&batches[at / 11], 1 + at as u64)[1].clone(), Vec::new()));
    let objects = batches.iter().map(|batch| (paths_of(batch, 0)[0].clone(), batch.clone()));
    server.put(objects.chain(markers).collect()).unwrap();

    let (host, link, mut running) = (Host::new(&["dull"]), server.link(), None);
    let joining = cost_of("joining", &link, || {
        running = Some(link.start(&host));
        host.wait_for("queue", &key(0));
    });
    assert_eq!(count(&joining, "GET /fleet/vault/inputs/"), 100);
    assert!(joining.iter().any(|request| request.line.contains("continuation-token")));

    let is_small = |requests: &[Request]| requests.iter().all(|request| request.bytes < 8000);
    let idle = cost_of("nothing new", &link, || ());
    assert!(count(&idle, "GET /fleet?") == idle.len() && is_small(&idle), "{idle:#?}");

    let fetching = cost_of("one input from another host", &link, || {
        let batch = pack([key(1)]);
        let [path, marker] = paths_of(&batch, 1102);
        server.put(vec![(path, batch)]).and_then(|()| server.put(vec![(marker, Vec::new())])).unwrap();
        host.wait_for("queue", &key(1));
    });
    assert!((count(&fetching, "GET /fleet/"), count(&fetching, "PUT")) == (1, 0) && is_small(&fetching));

    let sending = cost_of("one find of its own", &link, || host.find("default", "queue", &key(2)));
    assert!((count(&sending, "GET /fleet/"), count(&sending, "PUT")) == (0, 2) && is_small(&sending));

    running.take().unwrap().stop();
    assert_eq!((host.0.count("corpus_imported"), host.0.count("stage_import_runs") >= 100_000), (3, true));
    let resuming = cost_of("resuming", &link, || running = Some(link.start(&host)));
    // Only `campaign.json` is fetched.
    assert!((count(&resuming, "GET /fleet/"), count(&resuming, "PUT")) == (1, 0) && is_small(&resuming));
}
