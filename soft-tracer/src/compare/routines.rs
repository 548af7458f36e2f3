//! The code that appends a record to the log, shared by all sites.
//!
//! A site enters with its number and operands in the scratch area, and with RCX spilled and holding the way back.
//! In the bodies below RBX points at the scratch area, and RAX and RCX are taken.

use std::arch::global_asm;
use std::mem::offset_of;

use ptfuzz_abi::comparisons::{
    ALLOWANCES, COPIES, COPY_LEN, INTEGERS_LEN, MEMORY_LEN, RECORDS, RECORDS_LEN, USED,
};
use ptfuzz_abi::context::reg::{R8, R9, R10, R11, RAX, RBX, RDI, RDX, RSI};
use ptfuzz_abi::context::{Context, Scratch};
use ptfuzz_abi::layout::{COUNTERS, SCRATCH};

use crate::asm::Reg;
use crate::cache::Writer;

/// From the scratch area to the log.
const LOG: usize = (COUNTERS.offset - SCRATCH.offset) as usize;
const JUMP_TO_RCX: [u8; 2] = [0xff, 0xe1];

global_asm!(
    r"
    .pushsection .rodata

    // Charges the site, and points RDI at a new record that has its number. Goes to 9 if the log is full.
    .macro ptfuzz_claim len
        mov edx, [rbx + {site}]
        dec dword ptr [rbx + 4 * rdx + {allowances}]
        mov edi, \len
        xadd [rbx + {used}], edi
        cmp edi, {records_len} / 2
        jb 2f
        mov dword ptr [rbx + 4 * rdx + {allowances}], 0
        cmp edi, {records_len} - \len
        ja 9f
    2:  lea rdi, [rbx + rdi + {records}]
        mov [rdi], edx
    .endm

    .globl ptfuzz_log_integers, ptfuzz_log_memory, ptfuzz_log_end
    .hidden ptfuzz_log_integers, ptfuzz_log_memory, ptfuzz_log_end
ptfuzz_log_integers:
        ptfuzz_claim {integers_len}
        mov rdx, [rbx + {operands}]
        mov [rdi + 8], rdx
        mov rdx, [rbx + {operands} + 8]
        mov [rdi + 16], rdx
    9:

ptfuzz_log_memory:
        // If the second argument is a length, as that of memmem is, the third and fourth count.
        mov r8, [rbx + {operands} + 8]
        mov r9, [rbx + {operands} + 16]
        cmp r8, gs:[{least_pointer}]
        cmovb r8, r9
        cmovb r9, [rbx + {operands} + 24]
        mov [rbx + {operands} + 8], r8
        // Most calls are no comparisons, and a fault is dear.
        mov rsi, [rbx + {operands}]
        cmp rsi, gs:[{least_pointer}]
        jb 9f
        cmp r8, gs:[{least_pointer}]
        jb 9f
        or rsi, r8
        shr rsi, 47
        jnz 9f
        ptfuzz_claim {memory_len}
        mov [rdi + 8], r9
        add rdi, {copies}
        lea rdx, [rip + 5f]
        mov gs:[{peek}], rdx
        lea rdx, [rip + 6f]
        mov gs:[{peek_failed}], rdx

        // R9 counts the operands, and R10 tells that this one is the content of a string object.
        xor r9d, r9d
    3:  mov rsi, [rbx + 8 * r9 + {operands}]
        mov qword ptr [rdi], 0
        xor r10d, r10d
        // An aligned qword lies in one page, so the copy gets all that can be read.
    4:  mov r8d, esi
        and r8d, 7
        and rsi, -8
        xor edx, edx
    5:  mov r11, [rsi + rdx]
        mov [rdi + 8 + rdx], r11
        add edx, 8
        mov [rdi], r8d
        mov [rdi + 4], edx
        cmp edx, {copy_len} - 8
        jb 5b
        // A pointer followed by a small length is a string object, as in C++, Rust and Go.
    6:  or r10d, r8d
        jnz 7f
        inc r10d
        cmp edx, 16
        jb 7f
        mov r11, [rdi + 16]
        dec r11
        shr r11, 16
        jnz 7f
        mov rsi, [rdi + 8]
        mov r11, rsi
        shr r11, 40
        sub r11, 0x55
        cmp r11, 0x80 - 0x55
        jb 4b
    7:  add rdi, {copy_len}
        inc r9d
        cmp r9d, 2
        jb 3b
    9:
ptfuzz_log_end:
    .popsection
    ",
    site = const offset_of!(Scratch, site),
    operands = const offset_of!(Scratch, operands),
    peek = const offset_of!(Context, peek),
    peek_failed = const offset_of!(Context, peek_failed),
    used = const LOG + USED,
    allowances = const LOG + ALLOWANCES,
    records = const LOG + RECORDS,
    records_len = const RECORDS_LEN,
    integers_len = const INTEGERS_LEN,
    memory_len = const MEMORY_LEN,
    copies = const COPIES,
    copy_len = const COPY_LEN,
    least_pointer = const offset_of!(Context, least_pointer),
);

unsafe extern "C" {
    static ptfuzz_log_integers: u8;
    static ptfuzz_log_memory: u8;
    static ptfuzz_log_end: u8;
}

/// The machine code for integers and for memory.
fn bodies() -> [&'static [u8]; 2] {
    let labels = [&raw const ptfuzz_log_integers, &raw const ptfuzz_log_memory, &raw const ptfuzz_log_end];
    [0, 1].map(|index| {
        let len = labels[index + 1].addr() - labels[index].addr();
        // SAFETY: the labels stand in this order in one read-only section.
        unsafe { std::slice::from_raw_parts(labels[index], len) }
    })
}

/// The routines' addresses in the cache.
#[derive(Clone, Copy, Default)]
pub struct Routines {
    pub integers: u64,
    pub memory: u64,
}

impl Routines {
    pub fn emit(out: &mut Writer) -> Self {
        let [integers, memory] = bodies();
        Self {
            integers: wrap(out, integers, &[RAX, RBX, RDX, RDI]),
            memory: wrap(out, memory, &[RAX, RBX, RDX, RDI, RSI, R8, R9, R10, R11]),
        }
    }
}

/// Emits `body` so that it leaves the flags and the `borrowed` registers as they were, and returns the address.
fn wrap(out: &mut Writer, body: &[u8], borrowed: &[Reg]) -> u64 {
    let start = out.here();
    borrowed.iter().for_each(|&reg| out.spill(reg));
    out.save_flags();
    out.load_constant(RBX, SCRATCH.near(out.base()));
    out.bytes(body);
    out.restore_flags();
    borrowed.iter().for_each(|&reg| out.reload(reg));
    out.bytes(&JUMP_TO_RCX);
    start
}

/// Where a vector register goes that is a site's `index`th operand.
pub fn vector_address(code_cache: u64, index: usize) -> u64 {
    SCRATCH.near(code_cache) + (offset_of!(Scratch, vectors) + 32 * index) as u64
}
