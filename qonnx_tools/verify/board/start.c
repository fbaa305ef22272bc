/* Start-up and file access for a bare-metal program under QEMU, through semihosting. */
#include "exchange.h"

enum { SYS_OPEN = 0x01, SYS_PRINT = 0x04, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5 };
enum { FINISHED = 0x20026, CRASHED = 0x20023 };

extern uint32_t stack_end[];
int main(void);

static uint32_t semihosting_call(uint32_t request, const void *block) {
#ifdef __riscv
    register uint32_t first __asm__("a0") = request;
    register const void *second __asm__("a1") = block;
    __asm__ volatile(".balign 16\n .option push\n .option norvc\n"
                     "slli zero, zero, 31\n ebreak\n srai zero, zero, 7\n .option pop"
                     : "+r"(first) : "r"(second) : "memory");
#else
    register uint32_t first __asm__("r0") = request;
    register const void *second __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(first) : "r"(second) : "memory");
#endif
    return first;
}

int receive(void *data, uint32_t size) {
    static const uint32_t open_arguments[] = {(uint32_t) "in.bin", READ_BINARY, sizeof "in.bin" - 1};
    static uint32_t file;
    if (!file) file = semihosting_call(SYS_OPEN, open_arguments);
    const uint32_t block[] = {file, (uint32_t)data, size};
    return semihosting_call(SYS_READ, block) == 0; /* It returns how many bytes it did not read. */
}

void send(const void *data, uint32_t size) {
    static const uint32_t open_arguments[] = {(uint32_t) "out.bin", WRITE_BINARY, sizeof "out.bin" - 1};
    static uint32_t file;
    if (!file) file = semihosting_call(SYS_OPEN, open_arguments);
    const uint32_t block[] = {file, (uint32_t)data, size};
    semihosting_call(SYS_WRITE, block);
}

__attribute__((used, aligned(4))) void on_fault(void) {
    semihosting_call(SYS_PRINT, "the program crashed: an undefined instruction, or an unaligned or wild access\n");
    for (;;) semihosting_call(SYS_EXIT, (const void *)CRASHED);
}

__attribute__((used)) void on_reset(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: allow the FPU and Helium. */
    __asm__ volatile("dsb\n isb");
#endif
#if defined(__ARM_FEATURE_MVE)
    *(volatile uint32_t *)0xE000ED14 |= 1u << 19; /* CCR: low-overhead loops. */
#elif defined(__arm__) && !defined(__ARM_FEATURE_UNALIGNED)
    *(volatile uint32_t *)0xE000ED14 |= 1u << 3; /* CCR: the emulated core is larger, so trap unaligned access. */
#endif
    semihosting_call(SYS_EXIT, (const void *)(main() ? CRASHED : FINISHED));
}

#ifdef __riscv
__asm__(".pushsection .entry, \"ax\"\n .option arch, +zicsr\n"
        "la sp, stack_end\n la t0, on_fault\n csrw mtvec, t0\n tail on_reset\n .popsection");
#else
__attribute__((used, section(".entry"))) static const void *const vectors[] = {
    stack_end, on_reset, on_fault, on_fault, on_fault, on_fault, on_fault,
};
#endif
