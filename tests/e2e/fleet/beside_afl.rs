//! `-M`, `-S` and `-F`, with the real `afl-fuzz` in the same output folder.

use std::fs;
use std::process::Command;

use super::{Host, Running, bomb, key, wait_for};
use crate::support::command::{Campaign, files_in};
use crate::support::in_checkout;
use crate::support::sample::succeed;

/// So that `afl-fuzz` asks for no change to the machine.
const AFL_VARIABLES: [&str; 5] = [
    "AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES",
    "AFL_IMPORT_FIRST",
    "AFL_NO_AFFINITY",
    "AFL_NO_UI",
    "AFL_SKIP_CPUFREQ",
];

fn inputs_go_both_ways(our_role: &str, afls_role: &str) {
    let (host, afls_seeds) = (Host::new(&["dull", &key(0)]), Campaign::new(&[&key(1)]));
    let (ours, afls) = (host.0.out().join("pt/queue"), host.0.out().join("afl/queue"));
    // The first id that AFL++ will ask for is gone.
    succeed(&mut host.command(&[our_role, "pt", "-E", "1"]));
    fs::remove_file(&files_in(&ours)[0]).unwrap();

    let instrumented = host.beside("instrumented");
    succeed(Command::new("afl-cc").arg(in_checkout("targets/vault.c")).arg("-o").arg(&instrumented));
    let mut afl = Command::new("afl-fuzz");
    afl.envs(AFL_VARIABLES.map(|name| (name, "1"))).args([afls_role, "afl", "-t", "5000", "-i"]);
    afl.arg(afls_seeds.seeds()).arg("-o").arg(host.0.out()).arg(&instrumented).arg("@@");
    let ptfuzz = host.start(&[our_role, "pt"]);
    wait_for(&ours, "dull");
    // Before AFL++ starts, since only its first sync comes at a known time.
    host.find("pt", "queue", &key(2));
    let afl = Running::start(&mut afl, &host.beside("afl.log"));

    assert!(wait_for(&ours, &key(1)).contains(",sync:afl,src:000000"));
    assert!(wait_for(&afls, &key(0)).contains(",sync:pt,src:000001"));
    wait_for(&afls, &key(2));
    afl.stop();
    ptfuzz.stop();
    let stats = fs::read_to_string(host.0.out().join("pt/fuzzer_stats")).unwrap();
    assert!(stats.contains("corpus_imported   : 2\n"), "{stats}");
}

#[test]
fn with_afl_as_main() {
    inputs_go_both_ways("-S", "-M");
}

#[test]
fn with_afl_as_secondary() {
    inputs_go_both_ways("-M", "-S");
}

#[test]
fn a_foreign_corpus_gives_only_what_is_new() {
    let host = Host::new(&[&key(0)]);
    for (name, input) in [("a", key(0)), ("b", key(1)), ("c", bomb(0)), (".d", key(2)), ("e", String::new())]
    {
        fs::write(host.beside("given").join(name), input).unwrap();
    }
    succeed(&mut host.command(&["--until-crash", "-E", "1000"]));
    assert_eq!(host.0.finds("queue"), [key(0).into_bytes(), key(1).into_bytes()]);
    assert_eq!(host.wait_for("crashes", &bomb(0)), "id:000000,sig:06,sync:given_0,src:000002");
}
