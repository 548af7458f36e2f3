//! `ptfuzz cov`: its blocks against single steps, its lines against gcov, and what its page says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use goblin::elf::Elf;
use iced_x86::{Decoder, FlowControl};

use crate::support::command::{Campaign, files_in, ptfuzz};
use crate::support::coverage::Place;
use crate::support::processes::wait_until;
use crate::support::reference::Tracee;
use crate::support::run::Subject;
use crate::support::sample::{WITH_SYMBOLS, build, own_symbols, sample, succeed};
use crate::support::{folder, in_checkout, reference};

struct Report {
    stdout: String,
    page: String,
    drcov: Vec<u8>,
    lcov: Option<String>,
}

impl Report {
    fn of(campaign: &Campaign) -> Self {
        let output = ptfuzz().arg("cov").arg(campaign.out()).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !stderr.contains("will lack"), "{stderr}");
        let files = campaign.out().join("default/coverage");
        Self {
            stdout: String::from_utf8(output.stdout).unwrap(),
            page: fs::read_to_string(files.join("index.html")).unwrap(),
            drcov: fs::read(files.join("coverage.drcov")).unwrap(),
            lcov: fs::read_to_string(files.join("coverage.info")).ok(),
        }
    }

    /// Every byte of every block, read as Lighthouse does.
    fn reached(&self) -> BTreeSet<Place> {
        let mut rest = &self.drcov[..];
        let mut line = || {
            let (line, after) = rest.split_at(rest.iter().position(|&byte| byte == b'\n').unwrap());
            rest = &after[1..];
            str::from_utf8(line).unwrap()
        };
        assert_eq!([line(), line()], ["DRCOV VERSION: 2", "DRCOV FLAVOR: ptfuzz"]);
        let count: usize = line().strip_prefix("Module Table: version 2, count ").unwrap().parse().unwrap();
        assert_eq!(line(), "Columns: id, base, end, entry, path");
        let names = Vec::from_iter((0..count).map(|id| {
            let fields = Vec::from_iter(line().split(", "));
            assert_eq!((fields.len(), fields[0]), (5, id.to_string().as_str()));
            fields[4].rsplit('/').next().unwrap()
        }));
        let heading = line();
        let (records, []) = rest.as_chunks::<8>() else { panic!("a record is cut short") };
        assert_eq!(heading, format!("BB Table: {} bbs", records.len()));
        let blocks = records.iter().map(|&record| u64::from_le_bytes(record));
        let bytes =
            blocks.flat_map(|it| (0..it >> 32 & 0xffff).map(move |at| (it >> 48, (it & 0xffff_ffff) + at)));
        bytes.map(|(id, offset)| (names[id as usize].to_owned(), offset)).collect()
    }

    /// The visible text of each untaken branch, by rank.
    fn branches(&self) -> Vec<String> {
        let entries = self.page.split("<details id=\"branch-").skip(1);
        entries.map(|entry| visible(entry.split_once("</details>").unwrap().0)).collect()
    }
}

fn visible(html: &str) -> String {
    let texts = html.split('<').filter_map(|part| Some(part.split_once('>')?.1));
    let text = Vec::from_iter(texts.flat_map(str::split_whitespace)).join(" ");
    let entities = [("&quot;", "\""), ("&#x27;", "'"), ("&#x2f;", "/"), ("&lt;", "<"), ("&gt;", ">")];
    entities.iter().fold(text, |text, (entity, plain)| text.replace(entity, plain))
}

/// A finished campaign whose queue is exactly `inputs`, found a second apart.
fn campaign_of(program: &Path, arguments: &[&str], inputs: &[&str]) -> Campaign {
    let campaign = Campaign::new(&inputs[..1]);
    campaign.finish(&["-E", "1", "-t", "30000"], program, arguments);
    let queue = campaign.out().join("default/queue");
    files_in(&queue).iter().for_each(|file| fs::remove_file(file).unwrap());
    for (id, input) in inputs.iter().enumerate() {
        fs::write(queue.join(format!("id:{id:06},time:{}", 1000 * id)), input).unwrap();
    }
    campaign
}

/// Checks that the report has no instruction that single steps never run. Returns those that it lacks although
/// they run after a run's first edge. `modules` are the covered files, the program first.
#[track_caller]
fn missed_steps(modules: &[&Path], inputs: &[&str]) -> Vec<Place> {
    let reached = Report::of(&campaign_of(modules[0], &["@@"], inputs)).reached();
    let subject = Subject::new(modules[0], &["@@"]);
    let (mut possible, mut required) = (BTreeSet::new(), BTreeSet::new());
    let mut note = |tracee: &Tracee, (module, offset): &Place| {
        let bytes = tracee.read(nix::sys::ptrace::getregs(tracee.pid).unwrap().rip, 15);
        let instruction = Decoder::new(64, &bytes, 0).decode();
        possible.extend((0..instruction.len() as u64).map(|index| (module.clone(), offset + index)));
        matches!(instruction.flow_control(), FlowControl::ConditionalBranch | FlowControl::Return)
    };
    reference::step_through_all(&subject, inputs[0].as_bytes(), |tracee, place| _ = note(tracee, &place));
    for input in inputs {
        let mut has_branched = false;
        reference::step_through(&subject, input.as_bytes(), |tracee, place| {
            has_branched |= note(tracee, &place);
            required.extend(has_branched.then_some(place));
        });
    }
    // The loader calls `_fini`, which has no branch and so leaves no trace.
    for path in modules {
        let bytes = fs::read(path).unwrap();
        let elf = Elf::parse(&bytes).unwrap();
        let fini = elf.section_headers.iter().find(|it| &elf.shdr_strtab[it.sh_name] == ".fini").unwrap();
        let extent = fini.sh_offset..fini.sh_offset + fini.sh_size;
        required.retain(|(module, offset)| !(path.ends_with(module) && extent.contains(offset)));
    }
    assert!(required.len() > 20, "the reference saw next to nothing");
    let invented = Vec::from_iter(reached.difference(&possible));
    assert!(invented.is_empty(), "{modules:?} on {inputs:?}: {invented:x?}");
    required.difference(&reached).cloned().collect()
}

#[test]
fn blocks_are_those_that_single_steps_run() {
    for flags in [&["-O0"][..], &["-O2"], &["-O2", "-fno-plt"], &["-O1", "-no-pie", "-fcf-protection"]] {
        let program = build("castle", &[&["castle.c"], flags].concat());
        for inputs in [&["a", "z"][..], &["open sesame", "x"]] {
            assert_eq!(missed_steps(&[&program], inputs), [], "{flags:?} on {inputs:?}");
        }
    }
}

#[test]
fn blocks_are_followed_through_libraries_and_pointers() {
    let library = build("liblinked.so", &["library.c", "-shared", "-fPIC"]);
    let program = build("modules", &["modules.c", library.to_str().unwrap(), "-ldl"]);
    assert_eq!(missed_steps(&[&program, &library], &["abc", "linked only"]), []);
}

#[test]
fn blocks_are_followed_through_exceptions() {
    let program = build("exceptions", &["exceptions.cpp"]);
    let missed = missed_steps(&[&program], &["0", "2"]);
    // The runtime enters an empty destructor, and a landing pad that only jumps to the handler, with no edge.
    let symbols = own_symbols(&program, "exceptions.cpp");
    let traceless =
        symbols.iter().filter(|(name, _)| name.contains("ProblemD") || name.ends_with("attemptEj"));
    let is_traceless = |(_, offset): &Place| traceless.clone().any(|(_, extent)| extent.contains(offset));
    assert!(missed.len() <= 4 && missed.iter().all(is_traceless), "{missed:x?}");
}

#[test]
fn lines_are_those_that_gcov_counts() {
    let (work, inputs) = (folder(), ["a", "open sesame", "x", "e"]);
    let source = in_checkout("targets/castle.c").canonicalize().unwrap();
    let compile =
        |flag, name| succeed(Command::new("cc").current_dir(&work).args([flag, "-o", name]).arg(&source));
    compile("-g", "plain");
    compile("--coverage", "counted");
    for input in inputs {
        fs::write(work.path().join("input"), input).unwrap();
        Command::new(work.path().join("counted")).arg(work.path().join("input")).output().unwrap();
    }
    let counts = files_in(work.path()).into_iter().find(|file| file.extension() == Some("gcda".as_ref()));
    succeed(Command::new("gcov").current_dir(&work).arg(counts.unwrap()));
    let annotated = fs::read_to_string(work.path().join("castle.c.gcov")).unwrap();
    let expected = BTreeMap::from_iter(annotated.lines().filter_map(|line| {
        let [count, number, _] = Vec::from_iter(line.splitn(3, ':').map(str::trim))[..] else { return None };
        (count != "-").then(|| (number.parse::<usize>().unwrap(), count != "#####"))
    }));

    let lcov = Report::of(&campaign_of(&work.path().join("plain"), &["@@"], &inputs)).lcov.unwrap();
    let record = lcov.split("end_of_record").find(|record| record.contains("/castle.c\n")).unwrap();
    let rows = record.lines().filter_map(|line| line.strip_prefix("DA:")?.split_once(','));
    let found = BTreeMap::from_iter(rows.map(|(line, count)| (line.parse::<usize>().unwrap(), count != "0")));
    let text = fs::read_to_string(&source).unwrap();
    let differing = expected.iter().filter(|(line, has_run)| found.get(line) != Some(has_run));
    let differing = Vec::from_iter(differing.map(|(line, _)| text.lines().nth(line - 1).unwrap().trim()));
    let start_up = ["int main(int argc, char **argv) {", "verbose = getenv(\"CASTLE_VERBOSE\") != NULL;"];
    assert!(differing.iter().all(|line| start_up.contains(line)), "{differing:#?}");
    assert!(expected.len() > 30 && expected.values().filter(|&&has_run| !has_run).count() > 8);
    assert!(record.contains("FNDA:1,archive\n") && record.contains("FNDA:0,treasury\n"), "{record}");

    let sides_on = |part: &str| {
        let prefix = format!("BRDA:{},", text.lines().position(|line| line.contains(part)).unwrap() + 1);
        let rows = record.lines().filter(|row| row.starts_with(&prefix));
        String::from_iter(rows.filter_map(|row| row.chars().last()))
    };
    assert_eq!(
        [sides_on("if (verbose)"), sides_on("strcmp("), sides_on("STEPS(103)")],
        ["01", "11", "--------"]
    );
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in {text}"));
}

#[test]
fn untaken_branches_are_ranked_and_explained() {
    let program = build("castle", &["castle.c", "-g", "-O1"]);
    let campaign = campaign_of(&program.with_file_name(WITH_SYMBOLS), &[], &["x", "a", "b", "open up"]);
    fs::write(campaign.out().join("default/crashes/id:000000,sig:06,time:9000"), "!").unwrap();
    let report = Report::of(&campaign);
    let branches = report.branches();
    // The hash of one letter is that letter, and the first input leaves before it gets here.
    let hash = ["if (hash(&amp;input) ==", "cmp eax, 0x5ec2e7ed", "0x61 'a' = 0x5ec2e7ed 1", "id:000001"];
    assert_has(&branches[0], &hash);
    assert_has(&branches[0], &["main castle.c:", "inner_chamber", "common_room", "the treasury is open"]);
    assert_has(&branches[1], &["; strcmp", "\"open up\" = \"open sesame\"", "archive"]);
    assert_has(&branches[2], &["never varies", "; verbose", "0 ≠ 0 3", "explain"]);
    assert_has(&branches[3], &["dispatch", "4 of 6 cases untaken", "0x62 'b' against 0x61 to 0x66"]);
    assert!(!branches[0].contains("never varies"));
    assert!(!branches.iter().any(|branch| branch.contains("= 0x21 '!'")), "a crash has taken that branch");
    assert_has(&visible(&report.page), &["starts at the snapshot point", "last new edge came at 0:00:09"]);
    assert_has(&report.stdout, &["5 inputs", " in main, castle.c:", "index.html", "coverage.info"]);

    let stripped = Report::of(&campaign_of(&program, &["@@"], &["a"]));
    let start = own_symbols(&program, "castle.c")["inner_chamber"].start;
    assert_has(&stripped.branches()[0], &[&format!("sub_{start:x}"), "the treasury is open"]);
    assert!(stripped.lcov.is_none() && stripped.stdout.contains("lcov: none"));
}

#[test]
fn a_daemon_is_covered_while_its_campaign_runs() {
    let (campaign, program) = (Campaign::new(&["HI"]), sample("server"));
    let options = ["--listen", "tcp:80", "-V", "120", "-t", "30000"];
    let mut command = campaign.command(&options, &program.with_file_name(WITH_SYMBOLS), &["poll", "tcp:80"]);
    let mut fuzzer = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let report = std::panic::catch_unwind(|| {
        wait_until("the campaign has begun", || campaign.out().join("default/fuzzer_stats").exists());
        Report::of(&campaign)
    });
    assert!(fuzzer.try_wait().unwrap().is_none());
    fuzzer.kill().and_then(|()| fuzzer.wait()).unwrap();
    let report = report.unwrap();
    assert!(report.reached().len() > 200);
    assert!(report.branches().iter().any(|branch| branch.contains("sampled input")));
}

#[test]
fn hostile_names_stay_text() {
    const NAME: &str = "<script>$(id), \x1b[2J\nDA:7,7\n\"'";
    let work = folder();
    let (source, program) = (work.path().join(format!("{NAME}.c")), work.path().join(NAME));
    let text = fs::read_to_string(in_checkout("targets/castle.c")).unwrap();
    let text = text.replace("the treasury", "<script>\\n").replace("e7ed)", "e7ed) /* </pre><script>\x1b */");
    fs::write(&source, text).unwrap();
    succeed(
        Command::new("cc")
            .arg("-g")
            .arg("-I")
            .arg(in_checkout("targets"))
            .arg(&source)
            .arg("-o")
            .arg(&program),
    );
    let renames = ["main", "verbose"].map(|symbol| format!("--redefine-sym={symbol}={symbol}{NAME}"));
    succeed(Command::new("objcopy").args(renames).arg(&program));
    let report = Report::of(&campaign_of(&program, &["@@", NAME], &["a", NAME]));

    let shown = r"<script>$(id), \u{1b}[2J\nDA:7,7\n";
    assert_has(
        &report.branches()[0],
        &[&format!("main{shown}"), &format!("{shown}\"'.c:"), r"<script>\n is open"],
    );
    assert_eq!(report.page.matches("<script").count(), 1);
    assert!(!report.page.contains(NAME) && !report.page.contains("\"'"));
    assert!(report.reached().iter().all(|(module, _)| module.starts_with("<script>$(id),_\\u{1b}")));
    let lcov = report.lcov.unwrap();
    assert_has(&lcov, &[&format!("/{shown}"), "FNDA:1,main<script>$(id); "]);
    for text in [&report.page, &lcov, &report.stdout] {
        assert!(!text.contains('\x1b') && !text.contains("\nDA:7,7"), "{text}");
    }
}

#[test]
fn an_unusable_folder_gets_an_error_that_says_what_to_do() {
    let campaign = campaign_of(&sample("castle"), &[], &["a"]);
    let refusal = |arguments: &[&Path]| {
        let output = ptfuzz().arg("cov").args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert_has(&refusal(&[&campaign.seeds()]), &["holds no ptfuzz campaign"]);
    let file = campaign.seeds().join("0");
    assert_has(&refusal(&[&campaign.out(), "-o".as_ref(), &file]), &["choose another folder with -o"]);
    fs::remove_dir_all(campaign.out().join("default/queue")).unwrap();
    assert_has(&refusal(&[&campaign.out()]), &["holds no inputs yet"]);
}
