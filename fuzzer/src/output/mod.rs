//! The output folder, laid out as AFL++'s so that its tools work. `docs/output-folder.md` describes it.

mod claim;
mod client;
mod figures;
mod handover;
mod names;
mod pace;
mod recipe;
mod replay;
mod saved;
mod shelf;
mod shell;
mod stats;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
pub use figures::Figures;
use forksrv::Target;
pub use handover::{Handover, Legacy};
pub use names::{
    FILLER_SUFFIX, Label, Origin, has_only_new_counts, id_of, millis_of, parent_of, peer_of, plain_name,
};
pub use pace::{PUBLISH_PERIOD, Pace, TICK, unix_time};
pub use recipe::{Recipe, RecordedOptions};
pub use replay::{command_for_crash, command_for_heap_error};
pub use saved::{SavedCampaign, find_instances};
use serde::{Deserialize, Serialize};
pub use shelf::Shelf;
pub use shell::{quote, quote_all};
pub use stats::{BugSummary, HeapFigures, History, PlotPoint, Stats};

use crate::inputs::Form;
use crate::{files, text};

/// The name of a campaign's folder without `-M` or `-S`.
pub const INSTANCE: &str = "default";
/// Every file is written under this name, then renamed. Each of several workers adds its number.
const TEMPORARY: &str = ".writing";
const PROGRAM_HASH: &str = "program_hash";
const HEAP_CHECKED: &str = "heap_checked";
const RECIPE: &str = "target_options";
const CRASHES_README: &str = "\
Each id:* file here crashed the untouched program in a new process. sig: gives the signal, or is 00 for a panic,
a sanitizer's report or --crash-exit-code. ../reports has a page for each, with the command that replays it.
";

/// The ids in the queue below which entries have run with one end of their heap blocks guarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeapProgress {
    pub all: u32,
    /// For seeds and the entries that brought a new edge, which are checked first.
    pub new_code: u32,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Numbering {
    files: usize,
    next_id: u32,
}

/// One campaign's folder, locked against other fuzzers.
pub struct OutputFolder {
    instance: PathBuf,
    temporary: PathBuf,
    created_root: bool,
    /// The target and its arguments.
    command: Vec<OsString>,
    target: Target,
    /// What the statistics call the campaign, if not by its program.
    pub banner: Option<OsString>,
    numbering: [Numbering; Shelf::ALL.len()],
    _lock: Option<File>,
}

impl OutputFolder {
    /// Opens or creates the campaign `root/name` for the target `command`.
    pub fn open(root: &Path, name: &str, command: Vec<OsString>) -> Result<Self> {
        let (instance, created_root) = (root.join(name), !root.exists());
        let _lock = Some(claim::claim(root, &instance)?);
        let mut folder = Self {
            temporary: instance.join(TEMPORARY),
            instance,
            created_root,
            command,
            target: Target::default(),
            banner: None,
            numbering: Default::default(),
            _lock,
        };
        for shelf in Shelf::ALL {
            let path = folder.path(shelf);
            fs::create_dir_all(&path).map_err(|error| write_error(&path, error))?;
            let ids: Vec<u32> = folder.files(shelf)?.iter().filter_map(|file| id_of(file)).collect();
            folder.numbering[shelf as usize] =
                Numbering { files: ids.len(), next_id: ids.last().map_or(0, |id| id + 1) };
        }
        Ok(folder)
    }

    /// Fails if the queue here was made for another target, whose findings would get mixed with ours.
    pub fn check_same_target(&self) -> Result<()> {
        let Ok(recorded) = fs::read(self.instance.join("cmdline")) else { return Ok(()) };
        // The program may be reached by another path.
        let without_folder = |cmdline: &[u8]| {
            let program = cmdline.split(|&byte| byte == b'\n').next().unwrap_or_default();
            cmdline[program.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1)..].to_vec()
        };
        ensure!(
            self.count(Shelf::Queue) == 0 || without_folder(&recorded) == without_folder(&self.cmdline()),
            "{} holds a campaign for another command ({}); choose another folder with -o, \
             or pass -i - to carry it on with this command",
            text::path(&self.instance),
            text::printable(&recorded).trim_end().replace('\n', " "),
        );
        Ok(())
    }

    /// Records how the campaign was started. Saved inputs get the target's extension.
    pub fn begin(&mut self, target: Target) -> Result<()> {
        self.target = target;
        self.write("cmdline", &self.cmdline())?;
        let setup =
            format!("# environment variables:\n# command line:\n{}\n", quote_all(std::env::args_os()));
        self.write("fuzzer_setup", setup.as_bytes())?;

        // A full disk or a hard stop may have cut the last row short.
        let mut plot = fs::read(self.instance.join("plot_data")).unwrap_or_default();
        plot.truncate(plot.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1));
        self.write("plot_data", if plot.is_empty() { stats::PLOT_HEADER.as_bytes() } else { &plot })
    }

    /// Records how the target is run, for the commands that are given only this folder.
    pub fn note_recipe(&self, recipe: &Recipe) -> Result<()> {
        self.write(RECIPE, &recipe.to_bytes())
    }

    /// Records the program's bytes by their hash, and tells whether the last session had others.
    pub fn note_program(&self, bytes: &[u8]) -> Result<bool> {
        let hash = format!("{:032x}\n", twox_hash::XxHash3_128::oneshot(bytes));
        let earlier = fs::read_to_string(self.instance.join(PROGRAM_HASH));
        self.write(PROGRAM_HASH, hash.as_bytes())?;
        let has_changed = earlier.is_ok_and(|earlier| earlier != hash);
        if has_changed {
            self.note_heap_checked(Default::default())?;
        }
        Ok(has_changed)
    }

    /// For each guarded end.
    pub fn heap_checked(&self) -> [HeapProgress; 2] {
        let text = fs::read_to_string(self.instance.join(HEAP_CHECKED)).unwrap_or_default();
        let mut ids = text.split_whitespace().map(|id| id.parse().unwrap_or(0));
        let ids: [u32; 4] = std::array::from_fn(|_| ids.next().unwrap_or(0));
        [0, 1].map(|end| HeapProgress { all: ids[end], new_code: ids[2 + end] })
    }

    pub fn note_heap_checked(&self, [upper, lower]: [HeapProgress; 2]) -> Result<()> {
        let text = format!("{} {} {} {}\n", upper.all, lower.all, upper.new_code, lower.new_code);
        self.write(HEAP_CHECKED, text.as_bytes())
    }

    /// After a failed start, takes the folder away again unless it holds inputs or figures.
    pub fn remove_if_unused(&self) {
        let is_empty = |shelf| self.files(shelf).is_ok_and(|files| files.is_empty());
        if self.instance.join("fuzzer_stats").exists() || !Shelf::ALL.into_iter().all(is_empty) {
            return;
        }
        for shelf in Shelf::ALL {
            let _ = fs::remove_dir(self.path(shelf));
        }
        for file in ["cmdline", "fuzzer_setup", "plot_data", PROGRAM_HASH, RECIPE, HEAP_CHECKED] {
            let _ = fs::remove_file(self.instance.join(file));
        }
        // Whatever else is here would look foreign without the format file.
        if fs::read_dir(&self.instance).is_ok_and(|entries| entries.count() == 1) {
            let _ = fs::remove_file(self.instance.join(claim::FORMAT_FILE));
            let _ = fs::remove_dir(&self.instance);
        }
        if let Some(root) = self.instance.parent().filter(|_| self.created_root) {
            let _ = fs::remove_dir(root);
        }
    }

    /// The program's file name and its arguments, and the hash of its bytes.
    pub fn identity(&self) -> (Vec<String>, String) {
        let program = self.command.iter().take(1).filter_map(|program| Path::new(program).file_name());
        let words = program.chain(self.command.iter().skip(1).map(OsString::as_os_str));
        let hash = fs::read_to_string(self.instance.join(PROGRAM_HASH)).unwrap_or_default();
        (words.map(|word| word.to_string_lossy().into()).collect(), hash.trim_end().into())
    }

    /// `OUT/NAME`.
    pub fn instance(&self) -> &Path {
        &self.instance
    }

    /// Keeps new entries of the queue from the ids below `end`.
    pub fn skip_ids_below(&mut self, end: u32) {
        let next_id = &mut self.numbering[Shelf::Queue as usize].next_id;
        *next_id = end.max(*next_id);
    }

    pub fn path(&self, shelf: Shelf) -> PathBuf {
        self.instance.join(shelf.name())
    }

    /// How many numbered files a shelf holds.
    pub fn count(&self, shelf: Shelf) -> usize {
        self.numbering[shelf as usize].files
    }

    pub fn is_full(&self, shelf: Shelf) -> bool {
        self.count(shelf) >= shelf.capacity()
    }

    /// The inputs on a shelf: those with no id, then the others by id.
    pub fn files(&self, shelf: Shelf) -> Result<Vec<PathBuf>> {
        shelf.files_in(&self.instance)
    }

    /// Saves an input under the shelf's next id, and returns that id and the path.
    pub fn save(&mut self, shelf: Shelf, label: &Label, input: &[u8]) -> Result<(u32, PathBuf)> {
        let id = self.numbering[shelf as usize].next_id;
        let input = &*Form::of(&self.target).on_disk(input);
        let path = self.path(shelf).join(label.file_name(id, self.target.extension.as_deref()));
        // A queue entry can be found again, so only findings are worth a wait for the disk.
        let is_finding = shelf != Shelf::Queue;
        if let Err(error) = write_atomically(&self.temporary, &path, input, is_finding) {
            return Err(match is_finding.then(|| rescue(input)) {
                Some(Ok(copy)) => {
                    error.context(format!("a finding was saved as {} instead", text::path(copy)))
                }
                _ => error,
            });
        }
        self.note_saved(shelf, id);
        if shelf == Shelf::Crashes && self.count(shelf) == 1 {
            self.write("crashes/README.txt", CRASHES_README.as_bytes())?;
        }
        Ok((id, path))
    }

    /// The shell command that runs the untouched program on a saved input.
    pub fn replay_command(&self, saved: &Path) -> String {
        command_for_crash(&self.target, &std::path::absolute(saved).unwrap_or_else(|_| saved.into()))
    }

    /// Keeps a page about a finding, apart from the shelves, where other tools would take it for an input.
    pub fn save_report(&self, shelf: Shelf, id: u32, page: &str) -> Result<()> {
        let folder = self.instance.join("reports");
        fs::create_dir_all(&folder).map_err(|error| write_error(&folder, error))?;
        self.write(&format!("reports/{}-{id:06}.txt", shelf.name()), page.as_bytes())
    }

    /// Replaces a saved input with its trimmed form.
    pub fn replace(&self, path: &Path, input: &[u8]) -> Result<()> {
        write_atomically(&self.temporary, path, &Form::of(&self.target).on_disk(input), false)
    }

    /// The counters that the last session left.
    pub fn history(&self) -> History {
        History::from_figures(&Figures::read(&self.instance))
    }

    /// The course of the earlier sessions.
    pub fn plot(&self) -> Vec<PlotPoint> {
        let plot = fs::read(self.instance.join("plot_data")).unwrap_or_default();
        String::from_utf8_lossy(&plot).split_inclusive('\n').filter_map(PlotPoint::parse).collect()
    }

    /// Replaces `fuzzer_stats` and adds a row to `plot_data`.
    pub fn publish(&self, stats: &Stats) -> Result<()> {
        // afl-whatsup divides by both.
        if stats.entries == 0 || stats.history.runs == 0 {
            return Ok(());
        }
        let program = self.command.first().and_then(|program| Path::new(program).file_name());
        let banner = names::plain_name(self.banner.as_deref().or(program).unwrap_or_default());
        let command_line = std::env::args_os().collect::<Vec<_>>().join(OsStr::new(" "));
        self.write("fuzzer_stats", stats.render(&banner, &command_line.to_string_lossy()).as_bytes())?;

        let path = self.instance.join("plot_data");
        let plot = File::options().append(true).create(true).open(&path);
        plot.and_then(|mut plot| plot.write_all(stats.plot_row().as_bytes()))
            .map_err(|error| write_error(&path, error))
    }

    fn cmdline(&self) -> Vec<u8> {
        self.command.iter().flat_map(|arg| [arg.as_encoded_bytes(), b"\n"].concat()).collect()
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        write_atomically(&self.temporary, &self.instance.join(name), content, false)
    }
}

fn write_atomically(temporary: &Path, path: &Path, content: &[u8], durable: bool) -> Result<()> {
    files::replace_through(temporary, path, content, durable).map_err(|error| write_error(path, error))
}

fn write_error(path: &Path, error: io::Error) -> anyhow::Error {
    let way_out = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space",
        _ => "make the folder writable",
    };
    anyhow::anyhow!("cannot write {}: {error}; {way_out}, and the same command resumes", text::path(path))
}

/// The last resort for a finding that the output folder has no room for.
fn rescue(input: &[u8]) -> io::Result<PathBuf> {
    let mut file = tempfile::Builder::new().prefix("ptfuzz-finding-").tempfile()?;
    file.write_all(input)?;
    Ok(file.keep()?.1)
}
