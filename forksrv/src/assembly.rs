//! Instructions as text.

use iced_x86::{Formatter, Instruction, IntelFormatter, MemorySizeOptions};

/// In Intel's syntax, without sizes, and with numbers as C writes them.
pub fn assembly(instruction: &Instruction) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_memory_size_options(MemorySizeOptions::Never);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    options.set_always_show_scale(true);
    options.set_rip_relative_addresses(true);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_small_hex_numbers_in_decimal(false);
    options.set_branch_leading_zeros(false);
    let mut text = String::new();
    formatter.format(instruction, &mut text);
    text
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    #[test]
    fn operands_are_written_as_reports_show_them() {
        for (bytes, text) in [
            (&[0xc6, 0x04, 0x02, 0x00][..], "mov [rdx+rax*1], 0x0"),
            (&[0x3d, 0xed, 0xe7, 0xc2, 0x5e], "cmp eax, 0x5ec2e7ed"),
            (&[0x8b, 0x45, 0xf8], "mov eax, [rbp-0x8]"),
            (&[0x8b, 0x05, 0x10, 0, 0, 0], "mov eax, [rip+0x10]"),
            (&[0x75, 0x0e], "jne 0x1010"),
        ] {
            assert_eq!(assembly(&Decoder::with_ip(64, bytes, 0x1000, DecoderOptions::NONE).decode()), text);
        }
    }
}
