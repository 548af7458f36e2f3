//! The user and group ids that a target believes it has.
//!
//! A target holds no real capability, yet programs started by root expect to change ids and give up
//! capabilities. This model follows `credentials(7)` and `capabilities(7)`. It changes what the target is
//! told, never what the kernel lets it do.
#![expect(non_upper_case_globals, reason = "the kernel's names")]

use linux_raw_sys::errno::{EINVAL, EPERM};
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{
    PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, PR_CAP_AMBIENT_IS_SET, PR_CAP_AMBIENT_LOWER,
    PR_CAP_AMBIENT_RAISE, PR_CAPBSET_DROP, PR_CAPBSET_READ, PR_GET_KEEPCAPS, PR_GET_SECUREBITS,
    PR_SET_KEEPCAPS, PR_SET_SECUREBITS,
};

use crate::memory::{Answer, Errno, Fault, Memory, raw};

/// Supplementary groups beyond this many are forgotten, which keeps the state small.
const MAX_GROUPS: usize = 32;
/// The id that means "leave it as it is".
const KEEP: u32 = u32::MAX;

const ALL_CAPABILITIES: u64 = (1 << (CAP_LAST_CAP + 1)) - 1;
/// The capabilities that follow the file-system user id.
const FILE_CAPABILITIES: u64 = 1 << CAP_CHOWN
    | 1 << CAP_DAC_OVERRIDE
    | 1 << CAP_DAC_READ_SEARCH
    | 1 << CAP_FOWNER
    | 1 << CAP_FSETID
    | 1 << CAP_LINUX_IMMUTABLE
    | 1 << CAP_MAC_OVERRIDE
    | 1 << CAP_MKNOD;

// The secure bits. The bit above each one locks it.
const NO_ROOT: u32 = 1 << 0;
const NO_SETUID_FIXUP: u32 = 1 << 2;
const KEEP_CAPS: u32 = 1 << 4;
const NO_AMBIENT_RAISE: u32 = 1 << 6;
const SECURE_BITS: u32 = NO_ROOT | NO_SETUID_FIXUP | KEEP_CAPS | NO_AMBIENT_RAISE;

fn allowed_if(condition: bool) -> Answer {
    if condition { Ok(0) } else { Err(Errno(EPERM)) }
}

/// The four user ids, or the four group ids, of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct Ids {
    real: u32,
    effective: u32,
    saved: u32,
    file_system: u32,
}

impl Ids {
    fn all(id: u32) -> Self {
        Self { real: id, effective: id, saved: id, file_system: id }
    }

    fn holds(&self, id: u32) -> bool {
        [KEEP, self.real, self.effective, self.saved].contains(&id)
    }

    fn replace(&mut self, new: [u32; 3]) {
        for (id, new) in [&mut self.real, &mut self.effective, &mut self.saved].into_iter().zip(new) {
            if new != KEEP {
                *id = new;
            }
        }
        self.file_system = self.effective;
    }

    /// Answers one of the calls that set ids.
    fn set(&mut self, number: u32, [first, second, third]: [u32; 3], privileged: bool) -> Answer {
        match number {
            __NR_setuid | __NR_setgid if first == KEEP => return Err(Errno(EINVAL)),
            __NR_setuid | __NR_setgid if privileged => *self = Self::all(first),
            __NR_setuid | __NR_setgid => {
                allowed_if(first == self.real || first == self.saved)?;
                self.replace([KEEP, first, KEEP]);
            }
            __NR_setreuid | __NR_setregid => {
                let real_is_held = [KEEP, self.real, self.effective].contains(&first);
                allowed_if(privileged || real_is_held && self.holds(second))?;
                let saves = first != KEEP || (second != KEEP && second != self.real);
                self.replace([first, second, KEEP]);
                if saves {
                    self.saved = self.effective;
                }
            }
            __NR_setresuid | __NR_setresgid => {
                allowed_if(privileged || [first, second, third].iter().all(|&id| self.holds(id)))?;
                // A call that changes nothing leaves the file-system id alone too.
                if ![KEEP, self.real].contains(&first)
                    || second != KEEP
                    || ![KEEP, self.saved].contains(&third)
                {
                    self.replace([first, second, third]);
                }
            }
            // setfsuid and setfsgid return the old id whether or not they work.
            _ => {
                let old = self.file_system;
                if first != KEEP && (privileged || self.holds(first)) {
                    self.file_system = first;
                }
                return Ok(old.into());
            }
        }
        Ok(0)
    }

    fn get(&self, addresses: &[u64; 6], memory: &mut impl Memory) -> Answer {
        for (id, &address) in [self.real, self.effective, self.saved].iter().zip(addresses) {
            memory.write(address, &id.to_ne_bytes())?;
        }
        Ok(0)
    }
}

/// The credentials of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Identity {
    user: Ids,
    group: Ids,
    effective: u64,
    permitted: u64,
    inheritable: u64,
    bounding: u64,
    ambient: u64,
    secure_bits: u32,
    group_count: u32,
    groups: [u32; MAX_GROUPS],
}

impl Identity {
    /// The system calls that [`answer`](Self::answer) takes. Of `prctl` it takes only some options.
    #[rustfmt::skip]
    pub const CALLS: [u32; 23] = [
        __NR_getuid, __NR_geteuid, __NR_getresuid, __NR_setuid, __NR_setreuid, __NR_setresuid, __NR_setfsuid,
        __NR_getgid, __NR_getegid, __NR_getresgid, __NR_setgid, __NR_setregid, __NR_setresgid, __NR_setfsgid,
        __NR_getgroups, __NR_setgroups, __NR_capget, __NR_capset, __NR_prctl,
        __NR_chown, __NR_lchown, __NR_fchown, __NR_fchownat,
    ];

    /// A process that this user has just started. Root has every capability, and others none.
    pub fn new(uid: u32, gid: u32, groups: &[u32]) -> Self {
        let groups = &groups[..groups.len().min(MAX_GROUPS)];
        let mut identity = Self {
            user: Ids::all(uid),
            group: Ids::all(gid),
            effective: 0,
            permitted: 0,
            inheritable: 0,
            bounding: ALL_CAPABILITIES,
            ambient: 0,
            secure_bits: 0,
            group_count: groups.len() as u32,
            groups: [0; MAX_GROUPS],
        };
        identity.groups[..groups.len()].copy_from_slice(groups);
        identity.exec();
        identity
    }

    /// Follows a successful `execve` of a file with no set-id bit or capabilities of its own.
    pub fn exec(&mut self) {
        let is_root = |id| id == 0 && self.secure_bits & NO_ROOT == 0;
        self.permitted = self.ambient;
        if is_root(self.user.real) || is_root(self.user.effective) {
            self.permitted |= self.bounding | self.inheritable;
        }
        self.effective = if is_root(self.user.effective) { self.permitted } else { self.ambient };
        self.secure_bits &= !KEEP_CAPS;
        for ids in [&mut self.user, &mut self.group] {
            ids.replace([KEEP, KEEP, ids.effective]);
        }
    }

    /// The raw result of a call that reads or changes credentials; `None` for any other call.
    pub fn answer(&mut self, number: u32, args: &[u64; 6], memory: &mut impl Memory) -> Option<i64> {
        let ids = [args[0] as u32, args[1] as u32, args[2] as u32];
        Some(raw(match number {
            __NR_getuid => Ok(self.user.real.into()),
            __NR_geteuid => Ok(self.user.effective.into()),
            __NR_getgid => Ok(self.group.real.into()),
            __NR_getegid => Ok(self.group.effective.into()),
            __NR_getresuid => self.user.get(args, memory),
            __NR_getresgid => self.group.get(args, memory),
            __NR_setuid | __NR_setreuid | __NR_setresuid | __NR_setfsuid => self.set_user(number, ids),
            __NR_setgid | __NR_setregid | __NR_setresgid | __NR_setfsgid => {
                self.group.set(number, ids, self.can(CAP_SETGID))
            }
            __NR_getgroups => self.get_groups(args[0] as i32, args[1], memory),
            __NR_setgroups => self.set_groups(args[0] as u32, args[1], memory),
            __NR_capget => self.capget(args[0], args[1], memory),
            __NR_capset => self.capset(args[0], args[1], memory),
            __NR_prctl => self.prctl(args)?,
            __NR_chown | __NR_lchown | __NR_fchown => self.chown(ids[1], ids[2]),
            __NR_fchownat => self.chown(ids[2], args[3] as u32),
            _ => return None,
        }))
    }

    fn can(&self, capability: u32) -> bool {
        self.effective >> capability & 1 != 0
    }

    fn groups(&self) -> &[u32] {
        &self.groups[..MAX_GROUPS.min(self.group_count as usize)]
    }

    /// Sets user ids, and moves capabilities as they go from and to root.
    fn set_user(&mut self, number: u32, ids: [u32; 3]) -> Answer {
        let old = self.user;
        let result = self.user.set(number, ids, self.can(CAP_SETUID))?;
        if self.secure_bits & NO_SETUID_FIXUP != 0 {
            return Ok(result);
        }
        if old.holds(0) && !self.user.holds(0) {
            self.ambient = 0;
            if self.secure_bits & KEEP_CAPS == 0 {
                (self.permitted, self.effective) = (0, 0);
            }
        }
        let (from, to, affected) = match number {
            __NR_setfsuid => (old.file_system, self.user.file_system, FILE_CAPABILITIES),
            _ => (old.effective, self.user.effective, ALL_CAPABILITIES),
        };
        match (from, to) {
            (0, 1..) => self.effective &= !affected,
            (1.., 0) => self.effective |= self.permitted & affected,
            _ => {}
        }
        Ok(result)
    }

    fn get_groups(&self, room: i32, address: u64, memory: &mut impl Memory) -> Answer {
        let count = self.groups().len();
        if room != 0 && room < count as i32 {
            return Err(Errno(EINVAL));
        }
        if room != 0 && count != 0 {
            memory.write(address, self.groups.map(u32::to_ne_bytes)[..count].as_flattened())?;
        }
        Ok(count as i64)
    }

    fn set_groups(&mut self, count: u32, address: u64, memory: &mut impl Memory) -> Answer {
        allowed_if(self.can(CAP_SETGID))?;
        if count > NGROUPS_MAX {
            return Err(Errno(EINVAL));
        }
        let count = MAX_GROUPS.min(count as usize);
        let mut groups: [u32; MAX_GROUPS] = read_u32s(memory, address, count)?;
        if groups.contains(&KEEP) {
            return Err(Errno(EINVAL));
        }
        groups[..count].sort_unstable();
        (self.groups, self.group_count) = (groups, count as u32);
        Ok(0)
    }

    fn capget(&self, header: u64, data: u64, memory: &mut impl Memory) -> Answer {
        let halves = match (capability_halves(header, memory), data) {
            // This is how programs ask for the version.
            (Ok(_) | Err(Errno(EINVAL)), 0) => return Ok(0),
            (halves, _) => halves?,
        };
        let sets = [self.effective, self.permitted, self.inheritable];
        let words = [0, 32].map(|shift| sets.map(|set| ((set >> shift) as u32).to_ne_bytes()));
        memory.write(data, words[..halves].as_flattened().as_flattened())?;
        Ok(0)
    }

    fn capset(&mut self, header: u64, data: u64, memory: &mut impl Memory) -> Answer {
        let halves = capability_halves(header, memory)?;
        let words: [u32; 6] = read_u32s(memory, data, 3 * halves)?;
        let [effective, permitted, inheritable] =
            [0, 1, 2].map(|set| (u64::from(words[set + 3]) << 32 | u64::from(words[set])) & ALL_CAPABILITIES);
        let may_add = if self.can(CAP_SETPCAP) { self.bounding } else { self.bounding & self.permitted };
        allowed_if(inheritable & !(self.inheritable | may_add) == 0)?;
        allowed_if(permitted & !self.permitted == 0 && effective & !permitted == 0)?;
        (self.effective, self.permitted, self.inheritable) = (effective, permitted, inheritable);
        self.ambient &= permitted & inheritable;
        Ok(0)
    }

    fn prctl(&mut self, args: &[u64; 6]) -> Option<Answer> {
        let value = args[1];
        Some(match args[0] as u32 {
            PR_GET_KEEPCAPS => Ok((self.secure_bits & KEEP_CAPS != 0).into()),
            PR_SET_KEEPCAPS if value > 1 => Err(Errno(EINVAL)),
            PR_SET_KEEPCAPS => allowed_if(self.secure_bits & KEEP_CAPS << 1 == 0)
                .inspect(|_| self.secure_bits = self.secure_bits & !KEEP_CAPS | (value as u32 * KEEP_CAPS)),
            PR_CAPBSET_READ => capability_bit(value).map(|bit| (self.bounding & bit != 0).into()),
            PR_CAPBSET_DROP => allowed_if(self.can(CAP_SETPCAP)).and(capability_bit(value)).map(|bit| {
                self.bounding &= !bit;
                0
            }),
            PR_GET_SECUREBITS => Ok(self.secure_bits.into()),
            PR_SET_SECUREBITS => {
                let locks = self.secure_bits & SECURE_BITS << 1;
                let changeable = u64::from((SECURE_BITS | SECURE_BITS << 1) & !(locks | locks >> 1));
                allowed_if(self.can(CAP_SETPCAP) && (value ^ u64::from(self.secure_bits)) & !changeable == 0)
                    .inspect(|_| self.secure_bits = value as u32)
            }
            PR_CAP_AMBIENT if args[3] | args[4] != 0 => Err(Errno(EINVAL)),
            PR_CAP_AMBIENT => self.change_ambient(value, args[2]),
            _ => return None,
        })
    }

    fn change_ambient(&mut self, action: u64, capability: u64) -> Answer {
        let bit = capability_bit(capability)?;
        match u32::try_from(action) {
            Ok(PR_CAP_AMBIENT_IS_SET) => return Ok((self.ambient & bit != 0).into()),
            Ok(PR_CAP_AMBIENT_RAISE) => {
                allowed_if(self.permitted & self.inheritable & bit != 0)?;
                allowed_if(self.secure_bits & NO_AMBIENT_RAISE == 0)?;
                self.ambient |= bit;
            }
            Ok(PR_CAP_AMBIENT_LOWER) => self.ambient &= !bit,
            Ok(PR_CAP_AMBIENT_CLEAR_ALL) if capability == 0 => self.ambient = 0,
            _ => return Err(Errno(EINVAL)),
        }
        Ok(0)
    }

    /// The file is taken to exist and to belong to the caller. Its real owner stays.
    fn chown(&self, user: u32, group: u32) -> Answer {
        let own_user = [KEEP, self.user.file_system].contains(&user);
        let own_group = [KEEP, self.group.file_system].contains(&group) || self.groups().contains(&group);
        allowed_if(self.can(CAP_CHOWN) || own_user && own_group)
    }
}

fn capability_bit(capability: u64) -> Result<u64, Errno> {
    if capability <= CAP_LAST_CAP.into() { Ok(1 << capability) } else { Err(Errno(EINVAL)) }
}

/// How many 32-bit halves of each set the version in `header` carries.
fn capability_halves(header: u64, memory: &mut impl Memory) -> Result<usize, Errno> {
    match read_u32s(memory, header, 1)? {
        [_LINUX_CAPABILITY_VERSION_1] => Ok(1),
        [_LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3] => Ok(2),
        _ => {
            memory.write(header, &_LINUX_CAPABILITY_VERSION_3.to_ne_bytes())?;
            Err(Errno(EINVAL))
        }
    }
}

/// The `count` numbers at `address`, then zeros.
fn read_u32s<const N: usize>(
    memory: &mut impl Memory,
    address: u64,
    count: usize,
) -> Result<[u32; N], Fault> {
    let mut bytes = [[0; 4]; N];
    if count != 0 {
        memory.read(address, bytes[..count].as_flattened_mut())?;
    }
    Ok(bytes.map(u32::from_ne_bytes))
}
