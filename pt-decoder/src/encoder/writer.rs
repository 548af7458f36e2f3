//! Packets as bytes.

use crate::packet::{self, LOW_48, Tnt, extended, opcode, sign_extend};

/// The ways to write an IP, shortest first, each with its code in the header's top bits.
#[derive(Clone, Copy)]
pub enum IpForm {
    Low16 = 1,
    Low32 = 2,
    SignExtended = 3,
    Low48 = 4,
    Full = 6,
}

impl IpForm {
    pub const ALL: [Self; 5] = [Self::Low16, Self::Low32, Self::SignExtended, Self::Low48, Self::Full];
}

#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
    pub last_ip: u64,
}

impl Writer {
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Writes the low `len` bytes of `value`.
    #[inline]
    pub fn payload(&mut self, value: u64, len: usize) {
        // A fixed-size copy is much faster than one of `len` bytes.
        self.raw(&value.to_le_bytes());
        self.bytes.truncate(self.bytes.len() - (8 - len));
    }

    pub fn extended(&mut self, second: u8, payload: u64, len: usize) {
        self.raw(&[opcode::EXTENDED, second]);
        self.payload(payload, len);
    }

    pub fn psb(&mut self) {
        self.raw(&packet::PSB);
        self.last_ip = 0;
    }

    pub fn mode_64_bit(&mut self) {
        self.raw(&[opcode::MODE, 1]);
    }

    #[inline]
    pub fn tnt(&mut self, results: Tnt, long: bool) {
        if long {
            self.extended(extended::LONG_TNT, results.0, 6);
        } else {
            self.bytes.push((results.0 << 1) as u8);
        }
    }

    /// Writes a TIP, TIP.PGE, TIP.PGD or FUP in the first form, from `shortest` on, that can hold `ip`.
    #[inline]
    pub fn ip(&mut self, opcode: u8, ip: u64, shortest: IpForm) {
        let changed = ip ^ self.last_ip;
        let allows = |form: IpForm| shortest as u8 <= form as u8;
        let (form, len) = if changed <= 0xffff && allows(IpForm::Low16) {
            (IpForm::Low16, 2)
        } else if changed <= 0xffff_ffff && allows(IpForm::Low32) {
            (IpForm::Low32, 4)
        } else if ip == sign_extend(ip) && allows(IpForm::SignExtended) {
            (IpForm::SignExtended, 6)
        } else if changed <= LOW_48 && allows(IpForm::Low48) {
            (IpForm::Low48, 6)
        } else {
            (IpForm::Full, 8)
        };
        self.bytes.push((form as u8) << 5 | opcode);
        self.payload(ip, len);
        self.last_ip = ip;
    }
}
