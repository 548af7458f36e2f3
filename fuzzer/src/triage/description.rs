//! One crash for people and for programs. All of its text is safe to print.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use collafl_tables::{checked_headers, is_runtime_library, map_file};
use forksrv::{NativeRun, Outcome, Program, Root, StackFrame, Target, printable_tail};
use goblin::elf::program_header::PT_INTERP;
use serde::Serialize;

use crate::output::{command_for_crash, command_for_heap_error, quote};
use crate::symbols::{Source, Symbols};
use crate::text;

/// The text shows so much of a stack.
const SHOWN_FRAMES: usize = 12;

#[derive(Serialize)]
pub struct Description {
    /// The cause where it is known, else the signal.
    pub kind: String,
    pub place: String,
    #[serde(flatten)]
    source: Source,
    /// `None` where no signal ends the untouched binary.
    signal: Option<String>,
    access: Option<Access>,
    instruction: Option<String>,
    frames: Vec<Frame>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    overwritten_at: Vec<Frame>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block: Option<Block>,
    stderr: String,
    pub command: String,
}

#[derive(Serialize)]
struct Access {
    kind: String,
    address: String,
}

#[derive(Serialize)]
struct Block {
    size: u64,
    offset: i64,
    allocated_at: Vec<Frame>,
    freed_at: Vec<Frame>,
}

#[derive(Serialize)]
struct Frame {
    module: String,
    offset: String,
    #[serde(flatten)]
    source: Source,
    /// The calls that `source` was inlined through, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    inlined_into: Vec<Source>,
}

/// Describes the crashes of one target, and keeps the symbols that it has read.
pub struct Describer {
    target: Target,
    root: Root,
    is_static: bool,
    /// Where the target is started.
    directory: PathBuf,
    modules: HashMap<PathBuf, Symbols>,
}

/// `heap overflow (write)`, or where no more is known `SIGSEGV`.
pub fn describe_kind(run: &NativeRun) -> String {
    match (run.cause(), run.outcome) {
        (Some(cause), _) => cause.to_string(),
        (None, Outcome::Crashed(signal) | Outcome::Killed(signal)) => text::signal(signal),
        (None, Outcome::Exited(status)) => format!("exit status {status}"),
        (None, Outcome::TimedOut) => "a timeout".into(),
    }
}

pub fn describe_place(run: &NativeRun) -> String {
    run.fault.as_ref().map_or("an unknown place".into(), ToString::to_string)
}

impl Describer {
    pub fn new(target: &Target) -> Result<Self> {
        let program = Program::resolve(target)?;
        let (root, directory) = (program.root().clone(), std::env::current_dir().unwrap_or_default());
        let bytes = map_file(&root.on_host(program.path()))?;
        let is_static =
            checked_headers(&bytes).is_ok_and(|(_, all)| all.iter().all(|it| it.p_type != PT_INTERP));
        Ok(Self { target: target.clone(), root, is_static, directory, modules: HashMap::new() })
    }

    /// `saved` is the file of the input that `run` had.
    pub fn describe(&mut self, run: &NativeRun, saved: &Path) -> Description {
        let (crash, saved) = (&run.crash, self.directory.join(saved));
        let command = if run.needs_guard.is_some() {
            command_for_heap_error(&self.target, &saved, self.is_static)
        } else {
            command_for_crash(&self.target, &saved)
        };
        Description {
            kind: describe_kind(run),
            place: describe_place(run),
            source: self.source_of_place(run).unwrap_or_default(),
            signal: match run.outcome {
                Outcome::Crashed(signal @ 1..) if run.needs_guard.is_none() => Some(text::signal(signal)),
                _ => None,
            },
            access: crash
                .access
                .map(|it| Access { kind: it.kind.to_string(), address: format!("{:#x}", it.address) }),
            instruction: crash.instruction.clone(),
            frames: self.frames(&crash.stack),
            overwritten_at: self.frames(&crash.overwritten_at),
            block: crash.block.as_ref().map(|block| Block {
                size: block.size,
                offset: block.offset,
                allocated_at: self.frames(&block.allocated_at),
                freed_at: self.frames(&block.freed_at),
            }),
            stderr: printable_tail(&run.stderr),
            command: format!("cd {} && {command}", quote(&self.directory)),
        }
    }

    /// The place may be a function's start, and so none of the frames.
    fn source_of_place(&mut self, run: &NativeRun) -> Option<Source> {
        let (name, offset) = run.fault.as_ref()?.0.rsplit_once("+0x")?;
        let mut modules = run.crash.stack.iter().map(|frame| &frame.module);
        let module =
            modules.find(|module| text::path(module.file_name().unwrap_or_default()) == name)?.clone();
        Some(
            self.frames(&[StackFrame { module, offset: u32::from_str_radix(offset, 16).ok()? }])
                .pop()?
                .source,
        )
    }

    fn frames(&mut self, stack: &[StackFrame]) -> Vec<Frame> {
        let describe = |StackFrame { module, offset }: &StackFrame| {
            let symbols =
                self.modules.entry(module.clone()).or_insert_with(|| Symbols::load(&self.root, module));
            // The C library's lines are slow to read, and no help.
            let mut sources = if is_runtime_library(module) {
                vec![Source { function: symbols.function_at((*offset).into()), ..Source::default() }]
            } else {
                symbols.sources_at((*offset).into())
            };
            Frame {
                module: text::path(module.file_name().unwrap_or_default()),
                offset: format!("{offset:#x}"),
                source: sources.remove(0),
                inlined_into: sources,
            }
        };
        stack.iter().map(describe).collect()
    }
}

impl Description {
    /// For a crash whose output has been shown already.
    pub fn without_stderr(self) -> Self {
        Self { stderr: String::new(), ..self }
    }

    /// The place, with its function and line where they are known.
    pub fn headline(&self) -> String {
        format!("{} at {}{}", self.kind, self.place, spell_source(&self.source))
    }
}

fn spell_source(Source { function, file, line }: &Source) -> String {
    let function = function.as_ref().map_or_default(|name| format!(" in {name}"));
    match (file, line) {
        (Some(file), Some(line)) => format!("{function} ({file}:{line})"),
        _ => function,
    }
}

fn write_stack(formatter: &mut fmt::Formatter, title: &str, frames: &[Frame]) -> fmt::Result {
    if !frames.is_empty() {
        writeln!(formatter, "{title}:")?;
    }
    for (number, frame) in frames.iter().take(SHOWN_FRAMES).enumerate() {
        writeln!(formatter, "  #{number} {}+{}{}", frame.module, frame.offset, spell_source(&frame.source))?;
        for source in &frame.inlined_into {
            writeln!(formatter, "       inlined{}", spell_source(source))?;
        }
    }
    if frames.len() > SHOWN_FRAMES { writeln!(formatter, "  ...") } else { Ok(()) }
}

impl fmt::Display for Description {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "cause: {}", self.headline())?;
        let access = self.access.as_ref().map(|Access { kind, address }| format!("{kind} at {address}"));
        let block =
            self.block.as_ref().map(|it| format!("offset {} in a block of {} bytes", it.offset, it.size));
        for (name, value) in [
            ("signal", &self.signal),
            ("access", &access),
            ("block", &block),
            ("instruction", &self.instruction),
        ] {
            value.iter().try_for_each(|value| writeln!(formatter, "{name}: {value}"))?;
        }
        write_stack(formatter, "stack", &self.frames)?;
        write_stack(formatter, "return address overwritten at", &self.overwritten_at)?;
        if let Some(block) = &self.block {
            write_stack(formatter, "freed at", &block.freed_at)?;
            write_stack(formatter, "allocated at", &block.allocated_at)?;
        }
        if !self.stderr.is_empty() {
            // The bar keeps the target's lines from passing for ours.
            writeln!(formatter, "stderr:\n  | {}", self.stderr.replace('\n', "\n  | "))?;
        }
        writeln!(formatter, "replay: {}", self.command)
    }
}
