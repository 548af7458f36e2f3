//! A whole ELF program whose edges follow from its input.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::fs::{Access, access};
use tempfile::TempDir;

/// Where it is loaded.
pub const BASE: u64 = 0x40_0000;

std::arch::global_asm!(
    r#"
    .macro routine_label name
        .globl routine_\name
        .hidden routine_\name
        routine_\name:
    .endm
    .pushsection .rodata.self_check_routine, "a"
    routine_label file
        .byte 0x7f, 'E', 'L', 'F', 2, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0
        .short 2, 62                                  # an x86-64 executable
        .long 1
        .quad {base} + (.Lroutine_entry - routine_file), 64, 0
        .long 0
        .short 64, 56, 2, 0, 0, 0
        .long 1, 5                                    # load the whole file, readable and executable
        .quad 0, {base}, {base}, routine_end - routine_file, routine_end - routine_file, 4096
        .long 0x6474e551, 6                           # the stack is not executable
        .quad 0, 0, 0, 0, 0, 16

    .Lroutine_entry:
        push 0
        xor edi, edi
        mov rsi, rsp
        mov edx, 8
        mov eax, {read}
        syscall
        mov ebx, [rsp]
        cmp byte ptr [rsp + 4], 0
    routine_label fork_branch
        je routine_work
    routine_label fork
        mov eax, {fork}
        syscall
        mov edi, -1
        xor esi, esi
        xor edx, edx
        xor r10d, r10d
        mov eax, {wait4}
        syscall
    routine_label work
        lea rbp, [rip + routine_callee]
    routine_label turn
        lfence                                        # at full speed this loop could outrun the trace
    routine_label call
        call rbp
    routine_label after_call
        test bl, 3
    routine_label choice
        jnz routine_count
    routine_label fourth
        mov [rsp], ebx
    routine_label count
        dec ebx
    routine_label loop_branch
        jnz routine_turn
    routine_label after_loop
        lea rax, [rip + routine_leave]
    routine_label indirect_jump
        jmp rax
    routine_label callee
        ret
    routine_label leave
        xor edi, edi
        mov eax, {exit_group}
        syscall
    routine_label end
    .popsection
    .purgem routine_label
    "#,
    base = const BASE,
    read = const libc::SYS_read,
    fork = const libc::SYS_fork,
    wait4 = const libc::SYS_wait4,
    exit_group = const libc::SYS_exit_group,
);

macro_rules! label {
    ($name:ident) => {{
        unsafe extern "C" {
            static $name: u8;
        }
        &raw const $name
    }};
}

macro_rules! address {
    ($name:ident) => {
        BASE + (label!($name).addr() - label!(routine_file).addr()) as u64
    };
}

/// The file.
pub fn bytes() -> &'static [u8] {
    // SAFETY: both labels lie in the one block of read-only data above.
    unsafe { std::slice::from_raw_parts(label!(routine_file), (address!(routine_end) - BASE) as usize) }
}

/// How often each edge is taken, by the addresses of its ends.
pub type Edges = BTreeMap<(u64, u64), u64>;

/// What the routine is asked to do.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// Of its loop; at least 1.
    pub turns: u32,
    /// Whether a child runs the loop first.
    pub forks: bool,
}

impl Job {
    pub fn input(self) -> [u8; 8] {
        (u64::from(self.turns) | u64::from(self.forks) << 32).to_le_bytes()
    }

    pub fn edges(self) -> Edges {
        let (turns, processes) = (u64::from(self.turns), 1 + u64::from(self.forks));
        let in_each_process = [
            (address!(routine_call), address!(routine_callee), turns),
            (address!(routine_callee), address!(routine_after_call), turns),
            (address!(routine_choice), address!(routine_fourth), turns / 4),
            (address!(routine_choice), address!(routine_count), turns - turns / 4),
            (address!(routine_loop_branch), address!(routine_turn), turns - 1),
            (address!(routine_loop_branch), address!(routine_after_loop), 1),
            (address!(routine_indirect_jump), address!(routine_leave), 1),
        ];
        let first = if self.forks { address!(routine_fork) } else { address!(routine_work) };
        let taken = in_each_process.into_iter().filter(|&(.., count)| count > 0);
        let taken = taken.map(|(from, to, count)| ((from, to), count * processes));
        taken.chain([((address!(routine_fork_branch), first), 1)]).collect()
    }
}

/// The routine as an executable file, which goes away with the value.
pub struct Stored(TempDir);

impl Stored {
    /// Takes the first usual folder that allows execution.
    pub fn new() -> io::Result<Self> {
        let others = ["/var/tmp".into()].into_iter().chain(std::env::home_dir());
        others.fold(Self::in_folder(std::env::temp_dir()), |stored, folder: PathBuf| {
            stored.or_else(|first_error| Self::in_folder(folder).or(Err(first_error)))
        })
    }

    fn in_folder(folder: PathBuf) -> io::Result<Self> {
        let stored = Self(TempDir::with_prefix_in("ptfuzz-", folder)?);
        fs::write(stored.path(), bytes())?;
        fs::set_permissions(stored.path(), Permissions::from_mode(0o700))?;
        access(stored.path(), Access::EXEC_OK)?;
        Ok(stored)
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("self-check")
    }
}
