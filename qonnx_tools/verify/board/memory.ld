/* The names in capitals come from the command line. QEMU loads data in place, into zeroed memory. */
ENTRY(on_reset)
SECTIONS {
    .entry ENTRY_AT : { KEEP(*(.entry)) }
    /* Apart, so that .text is what the model needs and no more. */
    .harness CODE_AT : { *main.o(.text* .rodata* .srodata*) *start.o(.text* .rodata* .srodata*) }
    .text : { *(.text*) *(.rodata*) *(.srodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    ASSERT(. - CODE_AT <= CODE_BYTES, "the model is larger than the memory of the emulated board.")
    .data DATA_AT : { *(.data*) *(.sdata*) }
    .bss (NOLOAD) : { *(.bss*) *(.sbss*) *(COMMON) }
    stack_end = ALIGN(16) + 0x10000;
    ASSERT(SIZEOF(.data) + SIZEOF(.bss) + 0x11000 <= DATA_BYTES, "the model is larger than the memory of the emulated board.")
}
