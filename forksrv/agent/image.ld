/* One flat image at `image_address`, which the build script defines: code, then data. */
ENTRY(agent_start)

SECTIONS {
    . = image_address;
    agent_code_start = .;
    .text : { KEEP(*(.text.agent_start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    . = ALIGN(4096);
    agent_code_end = .;
    .data : { *(.data .data.* .got .got.*) }
    .bss : { *(.bss .bss.*) }
    ASSERT(. <= image_address + image_len, "the agent has outgrown its area")
    /DISCARD/ : { *(.eh_frame* .note* .comment .gcc_except_table*) }
}
