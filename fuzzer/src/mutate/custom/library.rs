//! One shared library with AFL++'s custom mutator interface, behind safe calls.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use anyhow::{Result, anyhow, ensure};
use forksrv::MAX_INPUT_LEN;
use libloading::os::unix::{Library as Handle, RTLD_NOW};

use crate::text;

/// More than AFL++'s `afl_state_t`, for which a library gets this many zeros.
const STATE_WORDS: usize = 1 << 20;
const MAX_DESCRIPTION: usize = 96;
/// In percent, as in AFL++.
const USUAL_HAVOC_CHANCE: u8 = 6;

type Data = *mut c_void;
type Out = *mut *mut u8;

struct Functions {
    fuzz_count: Option<unsafe extern "C" fn(Data, *mut u8, usize) -> c_uint>,
    fuzz: Option<unsafe extern "C" fn(Data, *mut u8, usize, Out, *mut u8, usize, usize) -> usize>,
    describe: Option<unsafe extern "C" fn(Data, usize) -> *const c_char>,
    post_process: Option<unsafe extern "C" fn(Data, *mut u8, usize, Out) -> usize>,
    init_trim: Option<unsafe extern "C" fn(Data, *mut u8, usize) -> c_int>,
    trim: Option<unsafe extern "C" fn(Data, Out) -> usize>,
    post_trim: Option<unsafe extern "C" fn(Data, u8) -> c_int>,
    havoc_mutation: Option<unsafe extern "C" fn(Data, *mut u8, usize, Out, usize) -> usize>,
    queue_get: Option<unsafe extern "C" fn(Data, *const c_char) -> u8>,
    queue_new_entry: Option<unsafe extern "C" fn(Data, *const c_char, *const c_char) -> u8>,
    deinit: Option<unsafe extern "C" fn(Data)>,
}

/// Where an input is put for the library, which may write to it and keep pointers into it. It never moves.
struct Loan(Vec<u8>);

impl Loan {
    fn new() -> Self {
        Self(vec![0; MAX_INPUT_LEN + 1])
    }

    /// The input is followed by a zero, for libraries that take it for a string.
    fn of(&mut self, input: &[u8]) -> *mut u8 {
        self.0[..input.len()].copy_from_slice(input);
        self.0[input.len()] = 0;
        self.0.as_mut_ptr()
    }
}

/// The user vouches for the library by naming it: every call below relies on its keeping to the interface.
pub struct Library {
    functions: Functions,
    data: Data,
    /// In percent for each of havoc's edits.
    pub havoc_chance: u8,
    pub wants_partner: bool,
    input: Loan,
    partner: Loan,
    trimmed: Loan,
    _state: Vec<u64>,
    _handle: Handle,
}

/// # Safety
/// `T` must be the type of the function `afl_custom_NAME`.
unsafe fn function<T: Copy>(handle: &Handle, name: &str) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { handle.get::<T>(format!("afl_custom_{name}").as_bytes()).ok().map(|symbol| *symbol) }
}

/// Replaces `output` with up to `limit` bytes of what `call` returns, and tells whether it returned any.
///
/// # Safety
/// `call` must leave the pointer null, or point it at as many bytes as it returns.
unsafe fn receive(output: &mut Vec<u8>, limit: usize, call: impl FnOnce(Out) -> usize) -> bool {
    let mut start = ptr::null_mut();
    let len = call(&raw mut start).min(limit);
    let has_result = len > 0 && !start.is_null();
    if has_result {
        // SAFETY: the caller's promise. The library has never seen `output`, so the two do not overlap.
        unsafe { std::slice::from_raw_parts(start, len) }.clone_into(output);
    }
    has_result
}

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}

impl Library {
    pub fn load(path: &OsStr, seed: u32) -> Result<Self> {
        let name = text::path(path);
        // SAFETY: loading runs the library's constructors, which is what the user has asked for.
        let handle = unsafe { Handle::open(Some(path), RTLD_NOW) }.map_err(|error| {
            let cause = text::printable(anyhow::Error::from(error).root_cause().to_string().as_bytes());
            anyhow!("cannot load the custom mutator {name}: {cause}; give the path of a library built with -shared")
        })?;
        // SAFETY: each type is that of AFL++'s interface. Those of `fn()` are only looked for, never called.
        let (functions, init, chance, opts_out, sends) = unsafe {
            let functions = Functions {
                fuzz_count: function(&handle, "fuzz_count"),
                fuzz: function(&handle, "fuzz"),
                describe: function(&handle, "describe"),
                post_process: function(&handle, "post_process"),
                init_trim: function(&handle, "init_trim"),
                trim: function(&handle, "trim"),
                post_trim: function(&handle, "post_trim"),
                havoc_mutation: function(&handle, "havoc_mutation"),
                queue_get: function(&handle, "queue_get"),
                queue_new_entry: function(&handle, "queue_new_entry"),
                deinit: function(&handle, "deinit"),
            };
            (
                functions,
                function::<unsafe extern "C" fn(Data, c_uint) -> Data>(&handle, "init"),
                function::<unsafe extern "C" fn(Data) -> u8>(&handle, "havoc_mutation_probability"),
                function::<extern "C" fn()>(&handle, "splice_optout").is_some(),
                function::<extern "C" fn()>(&handle, "fuzz_send").is_some(),
            )
        };
        let init =
            init.ok_or_else(|| anyhow!("{name} is no custom mutator: it must export afl_custom_init"))?;
        ensure!(
            !sends,
            "{name} exports afl_custom_fuzz_send, but ptfuzz delivers inputs itself; build it without"
        );
        let mut state = vec![0; STATE_WORDS];
        // SAFETY: the state lives as long as the library, and `data` is whatever the library wants passed back.
        let (data, chance) = unsafe {
            let data = init(state.as_mut_ptr().cast(), seed);
            (data, chance.map_or(USUAL_HAVOC_CHANCE, |chance| chance(data)))
        };
        Ok(Self {
            havoc_chance: functions.havoc_mutation.map_or(0, |_| chance),
            wants_partner: !opts_out,
            functions,
            data,
            input: Loan::new(),
            partner: Loan::new(),
            trimmed: Loan::new(),
            _state: state,
            _handle: handle,
        })
    }

    pub fn fuzzes(&self) -> bool {
        self.functions.fuzz.is_some()
    }

    pub fn post_processes(&self) -> bool {
        self.functions.post_process.is_some()
    }

    pub fn trims(&self) -> bool {
        let Functions { init_trim, trim, post_trim, .. } = self.functions;
        init_trim.is_some() && trim.is_some() && post_trim.is_some()
    }

    /// How many mutants the library wants to make of `input`, if it cares.
    pub fn fuzz_count(&mut self, input: &[u8]) -> Option<u64> {
        // SAFETY: the loan holds the input.
        Some(unsafe { self.functions.fuzz_count?(self.data, self.input.of(input), input.len()) }.into())
    }

    /// Writes a mutant of at most `limit` bytes, or returns false.
    pub fn fuzz(&mut self, input: &[u8], partner: Option<&[u8]>, limit: usize, mutant: &mut Vec<u8>) -> bool {
        let Some(fuzz) = self.functions.fuzz else { return false };
        let (start, other) =
            (self.input.of(input), partner.map_or(ptr::null_mut(), |it| self.partner.of(it)));
        let other_len = partner.map_or(0, <[u8]>::len);
        // SAFETY: the loans hold the inputs, and have room for any `limit`.
        unsafe {
            receive(mutant, limit, |out| fuzz(self.data, start, input.len(), out, other, other_len, limit))
        }
    }

    /// Makes one edit among havoc's.
    pub fn edit(&mut self, mutant: &mut Vec<u8>, limit: usize) {
        let Some(edit) = self.functions.havoc_mutation else { return };
        let (start, len) = (self.input.of(mutant), mutant.len());
        // SAFETY: the loan holds the input, and has room for any `limit`.
        unsafe { receive(mutant, limit, |out| edit(self.data, start, len, out, limit)) };
    }

    /// The library's name for its last mutant.
    pub fn describe(&mut self) -> Option<Vec<u8>> {
        // SAFETY: it returns a C string or null.
        unsafe {
            let text = self.functions.describe?(self.data, MAX_DESCRIPTION);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_bytes().to_vec())
        }
    }

    /// Turns `input` into what the target reads. False if the target must not get it.
    pub fn post_process(&mut self, input: &mut Vec<u8>) -> bool {
        let Some(process) = self.functions.post_process else { return true };
        let (start, len) = (self.input.of(input), input.len());
        // SAFETY: the loan holds the input.
        unsafe { receive(input, MAX_INPUT_LEN, |out| process(self.data, start, len, out)) }
    }

    /// Returns the number of steps, or a negative one for an error.
    pub fn begin_trim(&mut self, input: &[u8]) -> i32 {
        // SAFETY: the loan holds the input until the next trim.
        let begin = |begin: unsafe extern "C" fn(_, _, _) -> _| unsafe {
            begin(self.data, self.trimmed.of(input), input.len())
        };
        self.functions.init_trim.map_or(0, begin)
    }

    /// Writes the next step's candidate, or returns false.
    pub fn trim(&mut self, candidate: &mut Vec<u8>) -> bool {
        let Some(trim) = self.functions.trim else { return false };
        // SAFETY: it is given nothing but its own data.
        unsafe { receive(candidate, MAX_INPUT_LEN, |out| trim(self.data, out)) }
    }

    /// Returns the number of the next step, or a negative one for an error.
    pub fn end_trim_step(&mut self, is_kept: bool) -> i32 {
        // SAFETY: it is given nothing but its own data.
        self.functions.post_trim.map_or(-1, |end| unsafe { end(self.data, is_kept.into()) })
    }

    pub fn wants_entry(&mut self, file: &Path) -> bool {
        // SAFETY: the string outlives the call.
        self.functions.queue_get.is_none_or(|wants| unsafe { wants(self.data, c_path(file).as_ptr()) != 0 })
    }

    /// Tells whether the library has changed the file.
    pub fn announce_entry(&mut self, file: &Path, parent: Option<&Path>) -> bool {
        let Some(announce) = self.functions.queue_new_entry else { return false };
        let (file, parent) = (c_path(file), parent.map(c_path));
        // SAFETY: the strings outlive the call.
        unsafe {
            announce(self.data, file.as_ptr(), parent.as_deref().map_or(ptr::null(), CStr::as_ptr)) != 0
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if let Some(deinit) = self.functions.deinit {
            // SAFETY: this is the last call, and the library is still loaded.
            unsafe { deinit(self.data) };
        }
    }
}
