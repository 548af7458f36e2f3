//! The C library's functions that the image replaces.

use core::arch::naked_asm;

use linux_raw_sys::errno::{EINVAL, ENOMEM};
use ptfuzz_abi::heap::ALIGNMENT;

use crate::{allocate, check_all, machine, reallocate, release, size_of_block};

const PAGE: u64 = ptfuzz_abi::layout::PAGE as u64;

unsafe extern "C" {
    safe fn __errno_location() -> *mut u32;
}

/// Stands in for that import in a static program that lacks it.
#[unsafe(no_mangle)]
extern "C" fn ptfuzz_guard_errno() -> *mut u32 {
    static mut ERRNO: u32 = 0;
    &raw mut ERRNO
}

fn or_no_memory(address: u64) -> u64 {
    if address == 0 {
        // SAFETY: it points at this thread's `errno`.
        unsafe { __errno_location().write(ENOMEM) };
    }
    address
}

/// Exports functions of up to three arguments, each of which gets its return address as a fourth.
macro_rules! export {
    ($(fn $name:ident($a:pat, $b:pat, $c:pat, $caller:pat) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        extern "C" fn $name() {
            extern "C" fn body($a: u64, $b: u64, $c: u64, $caller: u64) -> u64 $body
            naked_asm!("mov rcx, [rsp]", "jmp {}", sym body)
        }
    )*};
}

/// As in glibc, an alignment that is no power of two is rounded up.
fn aligned(size: u64, alignment: u64, caller: u64) -> u64 {
    or_no_memory(alignment.checked_next_power_of_two().map_or(0, |it| allocate(size, it, caller)))
}

export! {
    fn malloc(size, _, _, caller) { aligned(size, ALIGNMENT, caller) }
    fn calloc(count, size, _, caller) { aligned(count.saturating_mul(size), ALIGNMENT, caller) }
    fn memalign(alignment, size, _, caller) { aligned(size, alignment, caller) }
    fn aligned_alloc(alignment, size, _, caller) { aligned(size, alignment, caller) }
    fn valloc(size, _, _, caller) { aligned(size, PAGE, caller) }
    fn pvalloc(size, _, _, caller) { aligned(size.checked_next_multiple_of(PAGE).unwrap_or(size), PAGE, caller) }

    fn posix_memalign(result, alignment, size, caller) {
        if !alignment.is_power_of_two() || alignment < 8 {
            return EINVAL.into();
        }
        let address @ 1.. = allocate(size, alignment, caller) else { return ENOMEM.into() };
        // SAFETY: the program has passed it for this purpose.
        unsafe { (result as *mut u64).write_unaligned(address) };
        0
    }

    // For size zero glibc returns null and musl an empty block. The block suits programs written for either.
    fn realloc(address, size, _, caller) {
        or_no_memory(if address == 0 { allocate(size, ALIGNMENT, caller) } else { reallocate(address, size, caller) })
    }

    fn free(address, _, _, caller) {
        if address != 0 {
            release(address, caller);
        }
        0
    }

    // A program may use all of this size, so it leaves out the canaries.
    fn malloc_usable_size(address, _, _, _) {
        if address == 0 { 0 } else { size_of_block(address).unwrap_or(0) }
    }

    fn _exit(status, _, _, _) { exit(status) }
    fn _Exit(status, _, _, _) { exit(status) }
}

fn exit(status: u64) -> ! {
    check_all();
    machine::exit(status)
}

/// A dynamic C library's `exit` goes to its own `_exit`, but runs this first.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        check_all();
    }
    at_exit
};

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    machine::exit(0)
}
