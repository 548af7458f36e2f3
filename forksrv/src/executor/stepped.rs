//! Emulated PT sees translated code and never the agent. Hardware without filters sees original code and all of
//! the agent, so this test writes that trace by single-stepping a worker under [`Tracer::None`].

use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use iced_x86::{DecoderOptions, FlowControl, Instruction, Mnemonic};
use nix::sys::ptrace::{self, AddressType, Options};
use pt_decoder::{Decoder, Encoder, reference};

use super::start::START_LIMIT;
use super::*;
use crate::Target;
use crate::sandbox::tracee::wait_for;
use crate::self_check::routine::{BASE, Edges, Job, Stored};

fn instruction_at(pid: Pid, address: u64) -> Instruction {
    let word = |offset| ptrace::read(pid, (address + offset) as AddressType).unwrap_or(0).to_le_bytes();
    iced_x86::Decoder::with_ip(64, &[word(0), word(8)].concat(), address, DecoderOptions::NONE).decode()
}

/// Encodes all that `worker` executes, until it has gone.
fn step(worker: Pid, encoder: &Mutex<Encoder>, attached: mpsc::Sender<()>) {
    ptrace::seize(worker, Options::empty()).and_then(|()| ptrace::interrupt(worker)).unwrap();
    // The instruction that is being stepped, unless the kernel has the next word.
    let mut running: Option<Instruction> = None;
    while let Ok((_, status)) = wait_for(worker)
        && libc::WIFSTOPPED(status)
    {
        let _ = attached.send(());
        let Ok(libc::user_regs_struct { rip, rax, .. }) = ptrace::getregs(worker) else { continue };
        let signal = Some(libc::WSTOPSIG(status)).filter(|&signal| signal != libc::SIGTRAP);
        let mut encoder = encoder.lock().unwrap();
        match running.filter(|_| encoder.is_enabled()) {
            Some(done) if signal.is_some() && rip == done.ip() => encoder.interrupt(rip),
            Some(done) => match done.flow_control() {
                FlowControl::ConditionalBranch => encoder.conditional(done.ip(), rip != done.next_ip()),
                FlowControl::IndirectBranch | FlowControl::IndirectCall => encoder.indirect(done.ip(), rip),
                FlowControl::Return => encoder.ret(done.ip(), rip),
                _ => {}
            },
            None => {}
        }
        // An interrupted system call starts again, at an address that the registers do not show yet.
        let restarts = (-516..=-512).contains(&(rax as i64)) && !encoder.is_enabled();
        running = (signal.is_none() && !restarts).then(|| instruction_at(worker, rip));
        match running {
            Some(next) => {
                if !encoder.is_enabled() {
                    encoder.enable(rip);
                }
                if next.mnemonic() == Mnemonic::Syscall {
                    encoder.disable(None);
                }
            }
            None if encoder.is_enabled() => encoder.interrupt(rip),
            None => {}
        }
        // SAFETY: this request takes no pointer. `nix` cannot name a real-time signal.
        unsafe {
            libc::ptrace(libc::PTRACE_SINGLESTEP, worker.as_raw(), 0_usize, signal.unwrap_or(0) as usize)
        };
    }
}

#[test]
fn a_trace_of_original_code_and_the_agent_gives_the_known_edges() {
    let (routine, job) = (Stored::new().unwrap(), Job { turns: 9, forks: false });
    for reset in [Reset::Snapshot, Reset::Fork] {
        let target = Target { program: routine.path().into(), ..Target::default() };
        let config = Config { target, tracer: Some(Tracer::None), reset: Some(reset), ..Config::default() };
        let mut executor = crate::self_check::when_not_busy(|| Executor::start(&config)).unwrap();
        // So that the worker which is traced has restored itself, or is not the first.
        executor.run(&job.input(), START_LIMIT).unwrap();

        let encoder = Arc::new(Mutex::new(Encoder::awkward(1, false)));
        encoder.lock().unwrap().begin();
        let (worker, shared, (attached, is_attached)) =
            (executor.session.worker, encoder.clone(), mpsc::channel());
        let stepper = thread::spawn(move || step(worker, &shared, attached));
        is_attached.recv().unwrap();
        assert_eq!(executor.run(&job.input(), 10 * START_LIMIT).unwrap(), Outcome::Exited(0));

        let trace = encoder.lock().unwrap().finish().to_vec();
        let (mut decoder, code) = (Decoder::new(&[]), executor.coverage.code());
        assert_eq!(decoder.decode(&trace, code).first_error, None, "{reset:?}");
        let by_libipt = reference::decode(&trace, &[], code);
        assert_eq!(by_libipt.first_error, None, "{reset:?}");
        for edges in [decoder.sorted_edges(), by_libipt.edges] {
            let (own, agent): (Vec<_>, Vec<_>) = edges.into_iter().partition(|edge| edge.from < 2 * BASE);
            let own: Edges = own.into_iter().map(|edge| ((edge.from, edge.to), edge.count)).collect();
            assert_eq!(own, job.edges(), "{reset:?}");
            assert!(agent.iter().any(|edge| edge.to < 2 * BASE), "the agent jumps back");
        }
        drop(executor);
        stepper.join().unwrap();
    }
}
