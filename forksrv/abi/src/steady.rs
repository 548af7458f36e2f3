//! The clock and the random bytes that every run sees, so that equal inputs give equal runs.
//!
//! The agent and the native runner that confirms crashes both answer from this model.

use core::time::Duration;

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    __NR_clock_gettime, __NR_getrandom, __NR_getrusage, __NR_gettimeofday, __NR_time, __NR_times,
    CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID, CLOCK_REALTIME, GRND_INSECURE, GRND_NONBLOCK, GRND_RANDOM,
    RUSAGE_CHILDREN, RUSAGE_THREAD,
};

use crate::memory::{Answer, Errno, Memory, raw, write_words};

/// The wall clock when a target starts: 2026-01-01 00:00 UTC.
const WALL_CLOCK_START: Duration = Duration::from_secs(1_767_225_600);
/// The monotonic clocks when a target starts. Programs take zero for "never".
const UPTIME_START: Duration = Duration::from_secs(3600);
/// Each reading moves the clock, so that a loop that waits for it ends.
const TICK: Duration = Duration::from_micros(10);
/// The unit of `times`, which is `USER_HZ` = 100 on x86-64.
const MILLIS_PER_CLOCK_TICK: u64 = 10;
/// The kernel's cap on the bytes that one call moves.
const MAX_TRANSFER: u64 = 0x7fff_f000;

/// The bytes behind `AT_RANDOM`, which seed the stack protector and pointer mangling.
pub const AT_RANDOM_BYTES: [u8; 16] = *b"\x5d\xc1\x8e\x27\xb4\x69\xf3\x1a\x90\x4b\xe6\x72\x0d\xa8\x35\xcf";

/// The devices whose bytes are those of `getrandom`.
pub const RANDOM_DEVICES: [&[u8]; 2] = [b"/dev/urandom", b"/dev/random"];

/// Time and randomness of one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steady {
    elapsed: Duration,
    draws: u64,
}

impl Steady {
    /// The system calls that [`answer`](Self::answer) takes.
    pub const CALLS: [u32; 6] =
        [__NR_clock_gettime, __NR_gettimeofday, __NR_time, __NR_times, __NR_getrandom, __NR_getrusage];

    /// The raw result of a call that reads a clock or random bytes; `None` for any other call.
    #[expect(non_upper_case_globals, reason = "the kernel's names")]
    pub fn answer(&mut self, number: u32, args: &[u64; 6], memory: &mut impl Memory) -> Option<i64> {
        Some(raw(match number {
            __NR_clock_gettime => self.clock_gettime(args[0] as i32, args[1], memory),
            __NR_gettimeofday => self.gettimeofday(args[0], args[1], memory),
            __NR_time => self.time(args[0], memory),
            __NR_times => self.times(args[0], memory),
            __NR_getrandom => self.getrandom(args[0], args[1], args[2] as u32, memory),
            __NR_getrusage => self.getrusage(args[0] as i32, args[1], memory),
            _ => return None,
        }))
    }

    /// What `clock` (a `CLOCK_*` id) shows now.
    pub fn peek(&self, clock: i32) -> Duration {
        let start = match clock {
            // REALTIME, REALTIME_COARSE, REALTIME_ALARM, TAI
            0 | 5 | 8 | 11 => WALL_CLOCK_START,
            // The CPU-time clocks.
            ..0 | 2 | 3 => Duration::ZERO,
            _ => UPTIME_START,
        };
        start.saturating_add(self.elapsed)
    }

    /// Reads `clock`, which moves it.
    pub fn read(&mut self, clock: i32) -> Duration {
        self.sleep(TICK);
        self.peek(clock)
    }

    /// Lets `span` pass at no cost.
    pub fn sleep(&mut self, span: Duration) {
        self.elapsed = self.elapsed.saturating_add(span);
    }

    /// The next random bytes, from SplitMix64.
    pub fn fill_random(&mut self, buffer: &mut [u8]) {
        for chunk in buffer.chunks_mut(8) {
            self.draws = self.draws.wrapping_add(1);
            let mut word = self.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            word ^= word >> 31;
            chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
        }
    }

    fn clock_gettime(&mut self, clock: i32, address: u64, memory: &mut impl Memory) -> Answer {
        // Id 10 is retired, and TAI is the last that every machine has.
        if clock == 10 || clock > 11 {
            return Err(Errno(EINVAL));
        }
        let now = self.read(clock);
        write_words(memory, address, [now.as_secs(), now.subsec_nanos().into()])
    }

    fn gettimeofday(&mut self, time: u64, zone: u64, memory: &mut impl Memory) -> Answer {
        let now = self.read(CLOCK_REALTIME as i32);
        if time != 0 {
            write_words(memory, time, [now.as_secs(), now.subsec_micros().into()])?;
        }
        if zone != 0 {
            write_words(memory, zone, [0])?;
        }
        Ok(0)
    }

    fn time(&mut self, address: u64, memory: &mut impl Memory) -> Answer {
        let seconds = self.read(CLOCK_REALTIME as i32).as_secs();
        if address != 0 {
            write_words(memory, address, [seconds])?;
        }
        Ok(seconds as i64)
    }

    fn times(&mut self, address: u64, memory: &mut impl Memory) -> Answer {
        let ticks = |span: Duration| span.as_millis() as u64 / MILLIS_PER_CLOCK_TICK;
        let used = self.read(CLOCK_PROCESS_CPUTIME_ID as i32);
        if address != 0 {
            write_words(memory, address, [ticks(used), 0, 0, 0])?;
        }
        Ok(ticks(self.peek(CLOCK_MONOTONIC as i32)) as i64)
    }

    fn getrandom(&mut self, address: u64, len: u64, flags: u32, memory: &mut impl Memory) -> Answer {
        let exclusive = GRND_RANDOM | GRND_INSECURE;
        if flags & !(exclusive | GRND_NONBLOCK) != 0 || flags & exclusive == exclusive {
            return Err(Errno(EINVAL));
        }
        let mut buffer = [0; 256];
        let len = len.min(MAX_TRANSFER);
        for done in (0..len).step_by(buffer.len()) {
            let chunk = &mut buffer[..(len - done).min(256) as usize];
            self.fill_random(chunk);
            if let Err(fault) = memory.write(address.wrapping_add(done), chunk) {
                return if done == 0 { Err(fault.into()) } else { Ok(done as i64) };
            }
        }
        Ok(len as i64)
    }

    fn getrusage(&mut self, who: i32, address: u64, memory: &mut impl Memory) -> Answer {
        if !(RUSAGE_CHILDREN..=RUSAGE_THREAD as i32).contains(&who) {
            return Err(Errno(EINVAL));
        }
        let mut usage = [0; 18];
        if who != RUSAGE_CHILDREN {
            let used = self.read(CLOCK_PROCESS_CPUTIME_ID as i32);
            (usage[0], usage[1]) = (used.as_secs(), used.subsec_micros().into());
        }
        write_words(memory, address, usage)
    }
}
