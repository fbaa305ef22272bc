/* Runs the self-test while a timer interrupts it every few dozen instructions, as a busy RTOS would at its worst. */
#include "net_self_test.h"

static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
static volatile uint32_t interrupts;

/* It overwrites the stack below that of the model, and the registers that a handler may. */
static __attribute__((noinline)) void scribble(void) {
    volatile uint32_t words[16];
    for (int i = 0; i < 16; i++) words[i] = 0xdeadbeef;
    interrupts += words[3] & 1;
#if defined(__ARM_FEATURE_MVE)
    __asm__ volatile("vmov.i8 q0, #85\n vmov.i8 q1, #85\n vmov.i8 q2, #85\n vmov.i8 q3, #85\n vctp.8 %0"
                     :: "r"(3) : "q0", "q1", "q2", "q3");
#endif
}

#ifdef __riscv
#define TIME (*(volatile uint64_t *)0x200bff8)
#define TIME_TO_INTERRUPT (*(volatile uint64_t *)0x2004000)

static __attribute__((interrupt, aligned(4))) void on_timer(void) {
    scribble();
    TIME_TO_INTERRUPT = TIME + 30 + interrupts % 7;
}

static void start_timer(void) {
    TIME_TO_INTERRUPT = 0;
    __asm__ volatile(".option arch, +zicsr\n csrw mtvec, %0\n csrs mie, %1\n csrsi mstatus, 8" :: "r"(on_timer), "r"(128));
}
#else
#define SYSTICK ((volatile uint32_t *)0xE000E010)
#define VTOR (*(void *volatile *)0xE000ED08)
void on_fault(void);

static void on_timer(void) {
    SYSTICK[0] = 0; /* Or this handler, which takes longer than a period, would be all that runs. */
    scribble();
    SYSTICK[1] = 60 + interrupts % 7;
    SYSTICK[2] = 0;
    SYSTICK[0] = 7;
}

static void start_timer(void) {
    static void (*vectors[16])(void) __attribute__((aligned(1024)));
    for (int i = 0; i < 16; i++) vectors[i] = i == 15 ? on_timer : on_fault;
    VTOR = vectors;
    SYSTICK[1] = 60;
    SYSTICK[0] = 7;
}
#endif

static __attribute__((noinline)) int stays_within_its_stack(void) {
    volatile uint8_t *top;
#ifdef __riscv
    __asm__ volatile("mv %0, sp" : "=r"(top));
#else
    __asm__ volatile("mov %0, sp" : "=r"(top));
#endif
    volatile uint8_t *const beyond = top - NET_STACK_BYTES - 1;
    for (int i = 0; i < 256; i++) beyond[-i] = 0xa5;
    net_run(arena);
    for (int i = 0; i < 256; i++)
        if (beyond[-i] != 0xa5) return 0;
    return 1;
}

int main(void) {
    if (!stays_within_its_stack()) return 1;
    start_timer();
    return net_self_test(arena) != 0 || interrupts < 100;
}

/* What instrumented code calls. */
uint32_t __stack_chk_guard = 1;
void __stack_chk_fail(void) { __builtin_trap(); }
void __gcov_init(void) {}
void __gcov_exit(void) {}
void __gcov_merge_add(void) {}
void __cyg_profile_func_enter(void *function, void *caller) { (void)function, (void)caller; }
void __cyg_profile_func_exit(void *function, void *caller) { (void)function, (void)caller; }
