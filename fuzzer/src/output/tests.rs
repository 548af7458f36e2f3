use super::*;

const LABEL: Label = Label {
    origin: Origin::Havoc { parent: 0, edits: 1 },
    signal: None,
    millis: 0,
    runs: 0,
    new_edge: false,
};

fn open(root: &Path, command: &str) -> Result<OutputFolder> {
    let mut folder = OutputFolder::open(root, INSTANCE, command.split(' ').map(OsString::from).collect())?;
    folder.check_same_target()?;
    folder.begin(Default::default())?;
    Ok(folder)
}

fn refusal(root: &Path, command: &str) -> String {
    open(root, command).err().expect("a refusal").to_string()
}

#[test]
fn a_folder_that_holds_something_else_is_left_alone() {
    for file in ["notes.txt", "default/cmdline", "default/queue/id:000000"] {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "precious").unwrap();
        let count = || walkdir::WalkDir::new(&root).into_iter().count();
        let before = count();
        assert!(refusal(root.path(), "a").contains("something other than"), "{file}");
        assert_eq!((fs::read(&path).unwrap(), count()), (b"precious".to_vec(), before));
    }
}

#[test]
fn a_second_fuzzer_is_refused_until_the_first_ends() {
    let root = tempfile::tempdir().unwrap();
    let first = open(root.path(), "a").unwrap();
    assert!(refusal(root.path(), "a").contains("another fuzzer"));
    drop(first);
    open(root.path(), "a").unwrap();
}

#[test]
fn another_format_is_refused() {
    let root = tempfile::tempdir().unwrap();
    drop(open(root.path(), "a").unwrap());
    fs::write(root.path().join("default/ptfuzz_format"), "2\n").unwrap();
    assert!(refusal(root.path(), "a").contains("another version"));
}

#[test]
fn another_command_is_refused_once_there_is_a_queue() {
    let root = tempfile::tempdir().unwrap();
    drop(open(root.path(), "./typo @@").unwrap());
    open(root.path(), "./a d/x @@").unwrap().save(Shelf::Queue, &LABEL, b"x").unwrap();
    assert!(refusal(root.path(), "./b d/x @@").contains("another command (./a d/x @@)"));
    assert!(refusal(root.path(), "./a e/x @@").contains("another command"));
    open(root.path(), "/bin/a d/x @@").unwrap();
}

#[test]
fn a_failed_start_removes_the_folder_unless_it_holds_a_finding() {
    let parent = tempfile::tempdir().unwrap();
    let root = parent.path().join("out");
    open(&root, "a").unwrap().remove_if_unused();
    assert!(!root.exists());

    let mut folder = open(&root, "a").unwrap();
    let (_, crash) = folder.save(Shelf::Crashes, &LABEL, b"x").unwrap();
    folder.remove_if_unused();
    assert!(crash.exists() && root.join("default/cmdline").exists());
}

#[test]
fn ids_carry_on_after_the_highest_present() {
    let root = tempfile::tempdir().unwrap();
    let mut folder = open(root.path(), "a").unwrap();
    let saved: Vec<_> = (0..3).map(|_| folder.save(Shelf::Crashes, &LABEL, b"x").unwrap()).collect();
    drop(folder);
    fs::remove_file(&saved[1].1).unwrap();
    let mut folder = open(root.path(), "a").unwrap();
    assert_eq!(folder.save(Shelf::Crashes, &LABEL, b"x").unwrap().0, 3);
    assert_eq!(folder.count(Shelf::Crashes), 3);
}

#[test]
fn a_torn_plot_row_is_dropped() {
    let root = tempfile::tempdir().unwrap();
    drop(open(root.path(), "a").unwrap());
    let plot = root.path().join("default/plot_data");
    fs::write(&plot, "# header\n1, 2\n3,").unwrap();
    drop(open(root.path(), "a").unwrap());
    assert_eq!(fs::read_to_string(plot).unwrap(), "# header\n1, 2\n");
}

#[test]
fn a_finding_outlives_a_full_disk() {
    let root = tempfile::tempdir().unwrap();
    let mut folder = open(root.path(), "a").unwrap();
    std::os::unix::fs::symlink("/dev/full", root.path().join("default").join(TEMPORARY)).unwrap();
    let error = folder.save(Shelf::Crashes, &LABEL, b"rare").unwrap_err();
    assert!(format!("{error:#}").contains("free some space"), "{error:#}");
    assert!(folder.files(Shelf::Crashes).unwrap().is_empty());

    let message = error.to_string();
    let copy = message.strip_circumfix("a finding was saved as ", " instead").unwrap();
    assert_eq!(fs::read(copy).unwrap(), b"rare");
    fs::remove_file(copy).unwrap();
}

#[test]
fn figures_are_read_from_the_start_of_a_swollen_file_and_never_from_a_fifo() {
    let instance = tempfile::tempdir().unwrap();
    let path = instance.path().join("fuzzer_stats");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(Figures::read(instance.path()).all().is_empty());
    fs::remove_file(&path).unwrap();
    let mut file = File::create(&path).unwrap();
    file.write_all(b"execs_done : 7\n").and_then(|()| file.set_len(1 << 40)).unwrap();
    assert_eq!(Figures::read(instance.path()).count("execs_done"), Some(7));
}
