//! The model of credentials against the kernel, which keeps them for each thread.

use std::io::{self, Write};

use libc::c_long;
use ptfuzz_abi::identity::Identity;
use ptfuzz_abi::memory::{Fault, Memory};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// The only memory that the calls are pointed at. It starts with a header for `capget` and `capset`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Buffer([u32; 16]);

const VERSION_3: u32 = 0x2008_0522;
const EMPTY: Buffer = Buffer([VERSION_3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
/// Arguments from here on are addresses in the buffer.
const HEADER: u64 = 1 << 40;
const DATA: u64 = HEADER + 8;

impl Memory for Buffer {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let words = &self.0[address.checked_sub(HEADER).ok_or(Fault)? as usize / 4..];
        into.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        Ok(())
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Fault> {
        let words = &mut self.0[address.checked_sub(HEADER).ok_or(Fault)? as usize / 4..];
        from.as_chunks().0.iter().zip(words).for_each(|(bytes, word)| *word = u32::from_ne_bytes(*bytes));
        Ok(())
    }
}

fn kernel(number: c_long, args: [u64; 3], buffer: &mut Buffer) -> i64 {
    let base = buffer.0.as_mut_ptr() as u64;
    let [first, second, third] = args.map(|arg| arg.checked_sub(HEADER).map_or(arg, |offset| base + offset));
    // SAFETY: every pointer is null or into the buffer, with room for what the call moves.
    match unsafe { libc::syscall(number, first, second, third, 0u64, 0u64) } {
        -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap()),
        result => result,
    }
}

fn model(
    identity: &mut Identity,
    number: c_long,
    [first, second, third]: [u64; 3],
    buffer: &mut Buffer,
) -> i64 {
    identity.answer(number as u32, &[first, second, third, 0, 0, 0], buffer).unwrap()
}

/// The model, set to the capabilities of the calling thread, which a container may have cut down.
fn like_this_thread() -> Identity {
    let (mut identity, mut buffer) = (Identity::new(0, 0, &[]), EMPTY);
    assert_eq!(kernel(libc::SYS_setgroups, [0; 3], &mut buffer), 0);
    for capability in 0..64 {
        if kernel(libc::SYS_prctl, [libc::PR_CAPBSET_READ as u64, capability, 0], &mut buffer) == 0 {
            model(&mut identity, libc::SYS_prctl, [libc::PR_CAPBSET_DROP as u64, capability, 0], &mut buffer);
        }
    }
    kernel(libc::SYS_capget, [HEADER, DATA, 0], &mut buffer);
    assert_eq!(model(&mut identity, libc::SYS_capset, [HEADER, DATA, 0], &mut buffer), 0);
    identity
}

fn random_call(random: &mut StdRng, buffer: &mut Buffer) -> (c_long, [u64; 3]) {
    use libc::*;
    let mut pick = |choices: &[u64]| choices[random.random_range(0..choices.len())];
    let ids = [(); 3].map(|()| pick(&[0, 0, 1, 2, u32::MAX.into()]));
    // CHOWN, SETGID, SETUID, SETPCAP, and one that does not exist.
    let capability = pick(&[0, 6, 7, 8, 63]);
    let prctl = |option: c_int, second, third| (SYS_prctl, [option as u64, second, third]);
    match pick(&[0, 0, 0, 1, 2, 3, 4, 5, 6, 6]) {
        0 => (
            pick(&[SYS_setuid, SYS_setreuid, SYS_setresuid, SYS_setfsuid].map(|call| call as u64)) as c_long,
            ids,
        ),
        1 => (
            pick(&[SYS_setgid, SYS_setregid, SYS_setresgid, SYS_setfsgid].map(|call| call as u64)) as c_long,
            ids,
        ),
        2 => {
            buffer.0[2..5].copy_from_slice(&ids.map(|id| id as u32));
            (SYS_setgroups, [pick(&[0, 1, 3]), pick(&[DATA, DATA, 0]), 0])
        }
        3 => {
            kernel(SYS_capget, [HEADER, DATA, 0], buffer);
            buffer.0[pick(&[2, 3, 4, 4]) as usize] ^= 1 << (capability % 32);
            buffer.0[0] = pick(&[VERSION_3.into(), VERSION_3.into(), 0x1998_0330, 5]) as u32;
            (SYS_capset, [HEADER, DATA, 0])
        }
        4 => prctl(
            pick(&[PR_SET_KEEPCAPS as u64, PR_SET_SECUREBITS as u64]) as c_int,
            pick(&[0, 1, 4, 0x30, 0x40]),
            0,
        ),
        5 => prctl(pick(&[PR_CAPBSET_READ as u64, PR_CAPBSET_DROP as u64]) as c_int, capability, 0),
        _ => prctl(PR_CAP_AMBIENT, pick(&[1, 2, 2, 3, 4]), capability),
    }
}

fn compare(seed: u64) {
    let (mut identity, mut random) = (like_this_thread(), StdRng::seed_from_u64(seed));
    let mut check = |(number, args): (c_long, [u64; 3]), mut real: Buffer| {
        let mut modelled = real;
        let answer = model(&mut identity, number, args, &mut modelled);
        let expected = kernel(number, args, &mut real);
        assert_eq!((answer, modelled), (expected, real), "seed {seed}: call {number} {args:x?}");
    };
    for _ in 0..30 {
        let mut buffer = EMPTY;
        check(random_call(&mut random, &mut buffer), buffer);
        for number in [libc::SYS_getresuid, libc::SYS_getresgid, libc::SYS_getuid, libc::SYS_getegid] {
            check((number, [DATA, DATA + 4, DATA + 8]), EMPTY);
        }
        check((libc::SYS_capget, [HEADER, DATA, 0]), EMPTY);
        check((libc::SYS_getgroups, [random.random_range(0..4), DATA, 0]), EMPTY);
        check((libc::SYS_prctl, [libc::PR_GET_SECUREBITS as u64, 0, 0]), EMPTY);
    }
}

#[test]
fn random_calls_get_the_kernels_answers() {
    let may_change_ids = || {
        [(libc::SYS_setgroups, 0), (libc::SYS_setgid, 2), (libc::SYS_setuid, 2)]
            .iter()
            .all(|&(number, id)| kernel(number, [id, 0, 0], &mut { EMPTY }) == 0)
    };
    if !std::thread::spawn(may_change_ids).join().unwrap() {
        return writeln!(io::stderr(), "SKIPPED: comparing with the kernel needs root").unwrap();
    }
    for seed in 0..500 {
        std::thread::spawn(move || compare(seed)).join().unwrap();
    }
}
