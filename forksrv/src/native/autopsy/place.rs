//! Names the place of a crash: the innermost code that is the program's own, not the machinery of dying.

use std::fmt;

use collafl_tables::is_runtime_library;
use goblin::elf::Elf;
use goblin::elf::reloc::R_X86_64_IRELATIVE;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};

use super::stack::Frame;
use crate::printable::{printable, printable_path};

/// `abort` is among so many innermost frames, after the functions that send its signal.
const DYING_DEPTH: usize = 3;
/// A place names at most so many frames, and so much of a line.
const MAX_NAMED: usize = 12;
const MAX_SOURCE_LEN: usize = 200;
/// Parts of the paths of Rust's standard library, wherever it was built.
const RUST_LIBRARY: [&str; 3] = ["library/core/src/", "library/alloc/src/", "library/std/src/"];
/// A panic in it is named by so many frames, since in a stripped program any one of them may be the library's.
const PANIC_CALLERS: usize = 3;
/// The entries to a sanitizer's runtime. A program that has it built in exports them, stripped or not.
const SANITIZER_ENTRIES: [&str; 6] = ["asan_", "lsan_", "msan_", "tsan_", "ubsan_", "interceptor_"];

/// Where a program crashed, in words that survive ASLR and are safe to print: `MODULE+0xOFFSET`, or for a
/// panic `FILE:LINE`. Where one of those is not enough to tell bugs apart, there are several.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FaultPlace(pub String);

impl fmt::Display for FaultPlace {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl FaultPlace {
    pub(super) fn of(frames: &[Frame]) -> Option<Self> {
        let names = frames.iter().take(MAX_NAMED).map(|frame| {
            let module = printable_path(frame.module.path.file_name().unwrap_or_default());
            format!("{module}+{:#x}", frame.aligned().offset)
        });
        Self::joined(names.collect(), " < ")
    }

    /// From what Rust or Go has written about a panic, and the `callers` that were on the stack then.
    pub(crate) fn of_panic(stderr: &[u8], callers: Option<&Self>) -> Option<Self> {
        let text = String::from_utf8_lossy(stderr);
        // A panic that ends a thread often leads to another where it is joined.
        let mut rust = text.lines().filter(|line| line.starts_with("thread '")).filter_map(|line| {
            Some(line.split_once(" panicked at ")?.1.rsplit(' ').next()?.trim_end_matches(':'))
        });
        let sources = [rust.next().or_else(|| go_source(&text)), rust.next_back()].into_iter().flatten();
        let tail =
            |source: &str| printable(&source.as_bytes()[source.len().saturating_sub(MAX_SOURCE_LEN)..]);
        let mut names: Vec<_> = sources.map(tail).collect();
        // Unrelated bugs end at one line of the standard library, such as that of "capacity overflow".
        if let Some((first, callers)) = names.first_mut().zip(callers)
            && RUST_LIBRARY.iter().any(|part| first.contains(part))
        {
            *first = format!("{first} < {callers}");
        }
        Self::joined(names, ", then ")
    }

    fn joined(names: Vec<String>, separator: &str) -> Option<Self> {
        (!names.is_empty()).then(|| Self(names.join(separator)))
    }
}

/// How the names start of the runtime's functions, and of those in the standard library that panic when misused.
const GO_BYSTANDERS: &str = "panic( runtime. internal/ bytes. container/ encoding/binary. maps. math/bits. math/rand \
    reflect. slices. sort. strconv. strings. sync. sync/ time. unicode/";

/// A traceback gives each call as a line with the function and an indented one with its source.
fn go_source(text: &str) -> Option<&str> {
    let lines = text.split_once("\ngoroutine ")?.1.lines();
    lines.clone().zip(lines.skip(1)).find_map(|(function, source)| {
        let is_runtime = GO_BYSTANDERS.split(' ').any(|name| function.starts_with(name));
        source.strip_prefix('\t').filter(|_| !is_runtime)?.split(" +0x").next()
    })
}

pub fn is_runtime(frame: &Frame) -> bool {
    is_runtime_library(frame.module.path) || frame.module.is_guard()
}

/// The frame to blame, or where none stands out, those that might be.
pub fn culprits<'f, 's, 'a>(frames: &'f [Frame<'s, 'a>], is_deliberate: bool) -> &'f [Frame<'s, 'a>] {
    let mut first = frames.first().is_some_and(is_static_string_function).into();
    if is_deliberate {
        first = (0..frames.len().min(DYING_DEPTH)).find(|&at| never_returns(&frames[at])).unwrap_or(0);
        let in_sanitizer = named(frames, is_sanitizer_entry);
        if let Some(entry) = in_sanitizer.iter().position(|&inside| inside) {
            first = entry + in_sanitizer[entry..].iter().take_while(|&&inside| inside).count();
        }
    }
    let Some(first) = (first..frames.len()).find(|&at| !is_runtime(&frames[at])) else {
        return &frames[..frames.len().min(1)];
    };
    // This needs no symbols, so it also passes a static `abort`, and the program's own `die`.
    let own = first..first + frames[first..].iter().take_while(|frame| !is_runtime(frame)).count();
    match own.clone().find(|&at| !is_deliberate || !never_returns(&frames[at])) {
        Some(at) => &frames[at..=at],
        None => &frames[own],
    }
}

/// Of the stack on which Rust reports a panic, the part that led to it, and its place.
///
/// The hook that writes the message returns, and the functions that lead to it do not. The last of those is kept,
/// since it may be the program's own.
pub fn behind_panic<'f, 's, 'a>(frames: &'f [Frame<'s, 'a>]) -> (&'f [Frame<'s, 'a>], Option<FaultPlace>) {
    let Some(first) = frames.iter().position(never_returns) else { return (frames, None) };
    let further = frames[first + 1..].iter().take_while(|frame| never_returns(frame)).count();
    let frames = &frames[first + further..];
    (frames, FaultPlace::of(&frames[..frames.len().min(PANIC_CALLERS)]))
}

/// Whether the frame's function has no way back to its caller.
fn never_returns(frame: &Frame) -> bool {
    let Some(table) = frame.module.table() else { return false };
    let Some(piece) = table.function_at(frame.offset) else { return false };
    let extent = |(start, code): (u32, &[u8])| u64::from(start)..u64::from(start) + code.len() as u64;
    let decode =
        |(start, code): (u32, _)| Decoder::with_ip(64, code, start.into(), DecoderOptions::NONE).into_iter();
    // GCC moves a call of `abort` out of its function, into a piece that the rest jumps to.
    let rest = table.function_before(frame.offset).filter(|&rest| {
        decode(rest).any(|jump| !jump.is_call_near() && extent(piece).contains(&jump.near_branch_target()))
    });
    let pieces = || rest.into_iter().chain([piece]);
    !pieces().flat_map(decode).any(|instruction| match instruction.flow_control() {
        FlowControl::Return => true,
        // These are tail calls.
        FlowControl::UnconditionalBranch => {
            !pieces().any(|piece| extent(piece).contains(&instruction.near_branch_target()))
        }
        FlowControl::IndirectBranch => instruction.is_ip_rel_memory_operand(),
        _ => false,
    })
}

/// For each frame, whether a symbol of its function has a name that is wanted.
pub fn named(frames: &[Frame], is_wanted: impl Fn(&str) -> bool) -> Vec<bool> {
    let mut inside = Vec::new();
    for run in frames.chunk_by(|a, b| std::ptr::eq(a.module, b.module)) {
        let module = run[0].module;
        let tables = module.elf().map(|elf| [(&elf.dynsyms, &elf.dynstrtab), (&elf.syms, &elf.strtab)]);
        let extents: Vec<_> = (tables.into_iter().flatten())
            .flat_map(|(symbols, names)| {
                symbols.iter().filter(|it| names.get_at(it.st_name).is_some_and(&is_wanted))
            })
            .map(|symbol| symbol.st_value..symbol.st_value.saturating_add(symbol.st_size))
            .collect();
        inside.extend(run.iter().map(|frame| {
            let address = module.table().map(|table| table.address_of(frame.offset));
            address.is_some_and(|address| extents.iter().any(|extent| extent.contains(&address)))
        }));
    }
    inside
}

fn is_sanitizer_entry(name: &str) -> bool {
    let name = name.strip_prefix("__").unwrap_or_default().trim_start_matches('_');
    SANITIZER_ENTRIES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether it is in `memcpy` or the like in a static program. Those come in a form for each processor, and the
/// functions that choose among them can be found without symbols.
fn is_static_string_function(frame: &Frame) -> bool {
    let module = frame.module;
    let is_static = |elf: &&Elf| elf.interpreter.is_none() && elf.libraries.is_empty();
    let (Some(elf), Some(table)) = (module.elf().filter(is_static), module.table()) else { return false };
    let relocations = elf.shdr_relocs.iter().flat_map(|(_, section)| section.iter());
    let choosers = relocations.filter(|it| it.r_type == R_X86_64_IRELATIVE).filter_map(|it| it.r_addend);
    let start = u64::from(frame.at_entry().offset);
    choosers
        .flat_map(|chooser| {
            module.instructions_around((chooser as u64).wrapping_sub(table.address_of(0)) as u32)
        })
        .any(|choice| choice.mnemonic() == Mnemonic::Lea && choice.memory_displacement64() == start)
}
