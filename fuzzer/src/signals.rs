//! The signals that ask a long command to stop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use forksrv::ProcessStatus;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

/// Returns the flag that Ctrl-C, SIGTERM and the loss of the terminal set.
pub fn catch_stop() -> io::Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    // `nohup` asks for a campaign that outlives its terminal.
    let ignores_hang_up = ProcessStatus::read("/proc/self").has_signal("SigIgn", SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain((!ignores_hang_up).then_some(SIGHUP)) {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    // Under `ulimit -f`, a write should fail as on a full disk, and not kill the fuzzer.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    Ok(interrupted)
}

/// Lets this process outlive one Ctrl-C. The second ends it.
pub fn ignore_first_interrupt() -> io::Result<()> {
    let has_come = Arc::<AtomicBool>::default();
    // Handlers run in this order.
    signal_hook::flag::register_conditional_default(SIGINT, has_come.clone())?;
    signal_hook::flag::register(SIGINT, has_come).map(drop)
}
