/* For measuring a model with no program round it. Nothing runs this image.
   It lies high, as RISC-V has shorter instructions for low addresses. */
SECTIONS {
    .text 0x40000000 : { *(.text*) }
    .rodata : { *(.rodata*) *(.srodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data : { *(.data*) *(.sdata*) }
    .bss (NOLOAD) : { *(.bss*) *(.sbss*) *(COMMON) }
}
