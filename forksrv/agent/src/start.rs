//! Setting the agent up in a process that has just called `execve`.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    __NR_arch_prctl, __NR_brk, __NR_getpid, __NR_mmap, __NR_mprotect, __NR_prctl, __NR_setrlimit,
    MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_NONE,
    PROT_READ, PROT_WRITE, RLIMIT_AS,
};
use linux_raw_sys::prctl::{PR_GET_NAME, PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};
use ptfuzz_abi::context::reg::RSP;
use ptfuzz_abi::layout::{
    Area, BASE, CODE_CACHE, CONTROL_FD, COUNTERS, INPUT, LOOKUP, MAILBOX, MAIN_IMAGE, PAGE, PAYLOAD,
    PRISTINE, PROBE_LOG, SCRATCH, SEEN,
};
use ptfuzz_abi::mailbox::Settings;
use ptfuzz_abi::steady::Steady;

use crate::batch::Batch;
use crate::daemon::Member;
use crate::machine::cpu::Fpu;
use crate::machine::entry::{self, Leave};
use crate::machine::fixed::{Global, context, mailbox};
use crate::machine::kernel::{self, Reply};
use crate::tasks::{Heritage, Ids, Threads};
use crate::{Agent, Process, Role, cycles, fail, files, fuzzer, memory, signals};

static AGENT: Global<Option<Agent>> = Global::new(None);

/// The agent, for the entry points.
pub fn agent() -> &'static mut Agent {
    AGENT.get().as_mut().expect("the agent has started")
}

/// For a program that has no snapshot.
const USUAL_LOWEST_ADDRESS: u64 = 1 << 20;

/// Interrupts are on, and bit 1 always is.
const INITIAL_FLAGS: u64 = 0x202;

/// `code_cache` is zero for a program that runs its original code.
pub extern "C" fn on_start(entry_point: u64, stack: u64, image: u32, code_cache: u64) -> Leave {
    fuzzer::IMAGE.store(image, Relaxed);
    if map_shared(MAILBOX, MAIN_IMAGE, MAILBOX.address(), PROT_READ | PROT_WRITE).is_err() {
        kernel::exit(1);
    }
    let settings = mailbox().settings;
    let heritage = Heritage::receive().unwrap_or_else(|| first_heritage(&settings));
    if let Err(why) = map_areas(image, code_cache) {
        fail(format_args!("cannot map its memory: {why:?}"));
    }
    let mut name = [0; _];
    let _ = syscall!(__NR_prctl, PR_GET_NAME, &mut name);
    let process = Process {
        name,
        identity: heritage.identity,
        steady: heritage.steady,
        signals: signals::Signals::new(heritage.ignored_signals),
        timers: heritage.timers,
        descriptors: files::Descriptors::new(heritage.outputs),
        input: files::Input::new(&settings, heritage.stdin_is_input, heritage.role),
        loans: Default::default(),
        conversation: Default::default(),
        brk: memory::Break::at(syscall!(__NR_brk, 0).unwrap_or(0)),
        last_thread_id: heritage.ids.own,
        last_words: Default::default(),
    };
    *AGENT.get() = Some(Agent {
        settings,
        role: heritage.role,
        ids: heritage.ids,
        process,
        threads: Threads::new(heritage.ids.own, heritage.signal_mask),
        snapshot: None,
        code_cache,
        translating: code_cache != 0 && !heritage.role.is_before_snapshot(),
        in_cache: None,
        batch: Batch::default(),
        daemon: Default::default(),
        lookups: Default::default(),
        announced: Default::default(),
    });

    let context = context();
    point_at_entries();
    context.registers.general[RSP] = stack;
    context.registers.rip = entry_point;
    context.registers.rflags = INITIAL_FLAGS;
    cycles::intercept(heritage.role == Role::Starting);
    Fpu::reset();
    signals::catch_all();
    intercept_system_calls();
    agent().proceed()
}

/// Tells translated code where the agent and the target are. A wild write may undo this, so each run does it again.
pub fn point_at_entries() {
    (context().syscall_entry, context().link_entry) = (entry::syscall(), entry::link());
    // Compared vectors are logged from the scratch area, which may lie below all of a static program.
    context().least_pointer = memory::lowest_address().unwrap_or(USUAL_LOWEST_ADDRESS).min(BASE);
}

/// Has every system call from outside the agent raise `SIGSYS`. Neither `fork` nor `execve` keeps this.
pub fn intercept_system_calls() {
    let code = entry::code();
    if syscall!(
        __NR_prctl,
        PR_SET_SYSCALL_USER_DISPATCH,
        PR_SYS_DISPATCH_ON,
        code.start,
        code.end - code.start
    )
    .is_err()
    {
        fail(format_args!("this kernel has no syscall user dispatch; ptfuzz needs Linux 5.11 or later"));
    }
}

/// Gives the running thread its thread-local storage.
pub fn set_fs_base(base: u64) -> Reply {
    const ARCH_SET_FS: u32 = 0x1002;
    syscall!(__NR_arch_prctl, ARCH_SET_FS, base)
}

fn first_heritage(settings: &Settings) -> Heritage {
    if settings.memory_limit != 0 {
        // The limit is for the program, so the agent's own address space comes on top.
        let limit = settings.memory_limit.saturating_add(CODE_CACHE.end().into());
        let _ = syscall!(__NR_setrlimit, RLIMIT_AS, &[limit, limit]);
    }
    let mut outputs = files::Descriptors::STANDARD_OUTPUTS;
    if let Some(daemon) = settings.daemon {
        outputs.set(1, !daemon.is_inetd);
        Member::found();
    }
    Heritage {
        role: Role::Starting,
        ids: Ids::first(syscall!(__NR_getpid).unwrap_or(0) as u32),
        identity: settings.identity,
        steady: Steady::default(),
        ignored_signals: 0,
        signal_mask: 0,
        timers: signals::Timers::new(),
        outputs,
        stdin_is_input: settings.input_is_stdin,
    }
}

fn map_areas(image: u32, code_cache: u64) -> Reply {
    let code = entry::code();
    syscall!(__NR_mprotect, code.start, code.end - code.start, PROT_READ | PROT_EXEC)?;
    syscall!(__NR_mprotect, BASE + u64::from(PROBE_LOG.end()), PAGE, PROT_NONE)?;
    map_shared(PAYLOAD, MAIN_IMAGE, PAYLOAD.address(), PROT_READ | PROT_WRITE)?;
    map_shared(INPUT, MAIN_IMAGE, INPUT.address(), PROT_READ)?;
    if code_cache != 0 {
        map_shared(COUNTERS, image, COUNTERS.near(code_cache), PROT_READ | PROT_WRITE)?;
        map_private(SCRATCH, SCRATCH.near(code_cache))?;
        map_shared(SEEN, image, SEEN.address(), PROT_READ)?;
        map_shared(LOOKUP, image, LOOKUP.address(), PROT_READ)?;
        map_shared(CODE_CACHE, image, code_cache, PROT_READ | PROT_EXEC)?;
    }
    map_private(PRISTINE, PRISTINE.address())
}

fn map_private(area: Area, address: u64) -> Reply {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    syscall!(__NR_mmap, address, area.len, PROT_READ | PROT_WRITE, flags, -1, 0)
}

fn map_shared(area: Area, image: u32, address: u64, protection: u32) -> Reply {
    syscall!(
        __NR_mmap,
        address,
        area.len,
        protection,
        MAP_SHARED | MAP_FIXED_NOREPLACE,
        CONTROL_FD,
        area.position(image)
    )
}
