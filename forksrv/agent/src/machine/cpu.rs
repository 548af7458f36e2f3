//! Vector and floating-point state, the kernel's signal frame, and the page copy that restoring rests on.

use core::arch::asm;
use core::arch::x86_64::__m256i;
use core::mem::offset_of;

use ptfuzz_abi::buckets::Avx2;
use ptfuzz_abi::context::{Context, Registers};
use ptfuzz_abi::layout::PAGE;

use super::user::zeroed;

/// x87, SSE, AVX, MPX, AVX-512 and protection keys.
const COMPONENTS: u32 = 0x2ff;
const PROTECTION_KEYS: u32 = 1 << 9;
const MXCSR: usize = 24;
const HEADER: usize = 512;

pub const TRAP_FLAG: u64 = 1 << 8;
pub const DIRECTION_FLAG: u64 = 1 << 10;

/// An XSAVE area.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Fpu([u8; 2752]);

impl Fpu {
    /// Stores the running thread's state.
    pub fn save(&mut self) {
        // SAFETY: the area is aligned and large enough for these components; the SSE registers are clobbered.
        unsafe {
            asm!(
                ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "movaps xmm\\n, gs:[{xmm} + 16 * \\n]",
                ".endr",
                "xsave64 [rdi]",
                xmm = const offset_of!(Context, xmm),
                in("rdi") self, in("eax") COMPONENTS, in("edx") 0,
                clobber_abi("C"),
            );
        }
    }

    /// Makes this the running thread's state.
    pub fn load(&self) {
        load_from(core::ptr::from_ref(self) as u64, COMPONENTS);
    }

    /// Gives the running thread the state that a signal handler starts with.
    pub fn reset() {
        let mut initial = zeroed::<Self>();
        initial.0[MXCSR..][..2].copy_from_slice(&0x1f80_u16.to_le_bytes());
        load_from(core::ptr::from_ref(&initial) as u64, COMPONENTS & !PROTECTION_KEYS);
    }

    /// Clears the bits with which [`Self::load`] would fault, in an area that the target could change.
    pub fn sanitize(&mut self) {
        let present = u32::from(self.0[HEADER]) | u32::from(self.0[HEADER + 1]) << 8;
        self.0[HEADER..][..64].fill(0);
        self.0[HEADER..][..4].copy_from_slice(&(present & COMPONENTS & enabled_components()).to_le_bytes());
        self.0[MXCSR + 2..][..2].fill(0);
    }
}

fn load_from(area: u64, components: u32) {
    // SAFETY: callers pass an area that XSAVE or the kernel wrote, or a sanitized one.
    unsafe {
        asm!(
            "xrstor64 [rdi]",
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            "movaps gs:[{xmm} + 16 * \\n], xmm\\n",
            ".endr",
            xmm = const offset_of!(Context, xmm),
            in("rdi") area, in("eax") components, in("edx") 0,
            clobber_abi("C"),
        );
    }
}

fn enabled_components() -> u32 {
    let low;
    // SAFETY: the fuzzer starts only where XSAVE is on.
    unsafe { asm!("xgetbv", in("ecx") 0, out("eax") low, out("edx") _, options(nomem, nostack)) };
    low
}

/// The kernel's `ucontext`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SignalContext {
    pub flags: u64,
    pub link: u64,
    /// The alternate stack: start, flags, size.
    pub stack: [u64; 3],
    pub general: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub segments: u64,
    /// Error code, trap number, old mask and fault address.
    pub trap: [u64; 4],
    pub fpu: u64,
    pub reserved: [u64; 8],
    pub mask: u64,
}

/// Where each register, by its number in an instruction, lies in [`SignalContext::general`].
pub const FRAME_ORDER: [usize; 16] = [13, 14, 12, 11, 15, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7];

impl SignalContext {
    pub fn registers(&self) -> Registers {
        Registers { general: FRAME_ORDER.map(|at| self.general[at]), rip: self.rip, rflags: self.rflags }
    }

    pub fn set_registers(&mut self, registers: &Registers) {
        for (at, value) in FRAME_ORDER.into_iter().zip(registers.general) {
            self.general[at] = value;
        }
        (self.rip, self.rflags) = (registers.rip, registers.rflags);
    }

    /// Takes the interrupted state out of a frame that the kernel made, so that the handler need not return.
    pub fn adopt(&self) {
        *super::fixed::registers() = self.registers();
        load_from(self.fpu, COMPONENTS);
    }
}

/// Makes the page at `to` equal the one at `from`, and tells whether it differed. Both must be mapped.
/// It clobbers vector state, so it is for between runs only.
pub fn restore_page(to: u64, from: u64, avx2: Option<Avx2>) -> bool {
    // SAFETY: both are pages of the tracker's, outside the agent's data, and AVX2 was detected.
    unsafe { if avx2.is_some() { restore_avx2(to, from) } else { restore_words(to, from) } }
}

#[target_feature(enable = "avx2")]
unsafe fn restore_avx2(to: u64, from: u64) -> bool {
    use core::arch::x86_64::{_mm256_or_si256, _mm256_setzero_si256, _mm256_testz_si256, _mm256_xor_si256};
    type Page = [__m256i; PAGE / 32];
    // SAFETY: the caller's promise.
    let (to, from) = unsafe { (&mut *(to as *mut Page), &*(from as *const Page)) };
    let mut difference = _mm256_setzero_si256();
    for (to, &from) in to.iter_mut().zip(from) {
        difference = _mm256_or_si256(difference, _mm256_xor_si256(core::mem::replace(to, from), from));
    }
    _mm256_testz_si256(difference, difference) == 0
}

unsafe fn restore_words(to: u64, from: u64) -> bool {
    type Page = [u64; PAGE / 8];
    // SAFETY: the caller's promise.
    let (to, from) = unsafe { (&mut *(to as *mut Page), &*(from as *const Page)) };
    to.iter_mut()
        .zip(from)
        .fold(0, |difference, (to, &from)| difference | core::mem::replace(to, from) ^ from)
        != 0
}
