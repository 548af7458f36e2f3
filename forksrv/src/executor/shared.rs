//! The memory file that the fuzzer and the target share, and the fuzzer's end of the mailbox.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use memmap2::{MmapMut, MmapOptions};
use nix::unistd::Pid;
use ptfuzz_abi::layout::{Area, CONTEXT, IMAGES, INPUT, MAILBOX, MAIN_IMAGE, PAYLOAD};
use ptfuzz_abi::mailbox::{AGENT_TURN, Event, FUZZER_TURN, Mailbox, Settings};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::thread::futex;

/// The target can change any of this memory at any time, so what is read from it is only ever data.
pub struct Shared {
    file: File,
    mailbox: MmapMut,
    payload: MmapMut,
    input: MmapMut,
}

impl Shared {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("ptfuzz", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(CONTEXT.position(IMAGES))?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self {
            mailbox: map(&file, MAILBOX, MAIN_IMAGE)?,
            payload: map(&file, PAYLOAD, MAIN_IMAGE)?,
            input: map(&file, INPUT, MAIN_IMAGE)?,
            file,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn map(&self, area: Area, image: u32) -> io::Result<MmapMut> {
        map(&self.file, area, image)
    }

    /// Writes bytes that will lie at `address` once the target has mapped their area.
    pub fn write_at(&self, bytes: &[u8], address: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, address - ptfuzz_abi::layout::BASE)
    }

    pub fn mailbox(&self) -> &Mailbox {
        // SAFETY: the mapping is aligned and large enough, and the fuzzer reads only the atomic fields.
        unsafe { &*self.mailbox.as_ptr().cast() }
    }

    /// Before the first agent starts.
    pub fn set_settings(&mut self, settings: Settings) {
        // SAFETY: as in `mailbox`, and no reference to it is alive.
        unsafe { (&raw mut (*self.mailbox.as_mut_ptr().cast::<Mailbox>()).settings).write(settings) }
    }

    /// `inputs` must fit their area and the mailbox.
    pub fn set_batch(&mut self, inputs: &[&[u8]]) {
        let mut end = 0;
        for (index, input) in inputs.iter().enumerate() {
            self.input[end..][..input.len()].copy_from_slice(input);
            end += input.len();
            self.mailbox().input_ends[index].store(end as u32, Relaxed);
        }
        let mailbox = self.mailbox();
        mailbox.batch_len.store(inputs.len() as u32, Relaxed);
        for word in
            [&mailbox.position, &mailbox.stop, &mailbox.child_crash, &mailbox.forks, &mailbox.main_has_ended]
        {
            word.store(0, Relaxed);
        }
    }

    /// Makes the input that is running the last of its batch, and tells which it is.
    pub fn close_batch(&self) -> usize {
        self.mailbox().batch_len.store(0, Relaxed);
        self.mailbox().position.load(Relaxed) as usize
    }

    /// The bytes that go with the current event.
    pub fn payload(&self, len: u64) -> &[u8] {
        self.payload.get(..len as usize).unwrap_or(&self.payload)
    }

    /// Waits for the agent's next event, at most for `patience`, and tells whether there is one.
    pub fn await_event(&self, patience: Duration) -> bool {
        let turn = &self.mailbox().turn;
        if turn.load(Acquire) != FUZZER_TURN {
            // Whatever ends the wait, the word tells.
            let _ = futex::wait(turn, futex::Flags::empty(), AGENT_TURN, patience.try_into().ok().as_ref());
        }
        turn.load(Acquire) == FUZZER_TURN
    }

    /// The current event; `None` if the mailbox holds nonsense.
    pub fn event(&self) -> Option<Event> {
        Event::decode(self.mailbox().event.each_ref().map(|word| word.load(Relaxed)))
    }

    /// The process that posted the current event.
    pub fn sender(&self) -> Option<Pid> {
        // SAFETY: this command takes no argument.
        let pid = unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_GETOWN) };
        (pid > 0).then(|| Pid::from_raw(pid))
    }

    pub fn answer(&self, answer: [u64; 2]) {
        let mailbox = self.mailbox();
        for (cell, word) in mailbox.answer.iter().zip(answer) {
            cell.store(word, Relaxed);
        }
        mailbox.turn.store(AGENT_TURN, Release);
        let _ = futex::wake(&mailbox.turn, futex::Flags::empty(), i32::MAX as u32);
    }
}

fn map(file: &File, area: Area, image: u32) -> io::Result<MmapMut> {
    // SAFETY: the file is sealed against shrinking, and any bytes are valid in it.
    unsafe { MmapOptions::new().offset(area.position(image)).len(area.len).map_mut(file) }
}
