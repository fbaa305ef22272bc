/* For measuring a model with no program round it. Nothing runs this image. */
SECTIONS {
    .text 0x10000 : { *(.text*) }
    .rodata : { *(.rodata*) *(.srodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data : { *(.data*) *(.sdata*) }
    .bss (NOLOAD) : { *(.bss*) *(.sbss*) *(COMMON) }
}
