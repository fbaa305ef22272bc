/* Windows of memory that, while they are locked, can only be read, and lie between gaps that cannot be touched. */
#include <stdint.h>

enum { WINDOWS = 3, WINDOW_BYTES = 1 << 16, FENCE_BYTES = 8 * WINDOW_BYTES };

static uint8_t *fence(void);

static uint8_t *window(int number) { return fence() + (2 * number + 1) * WINDOW_BYTES; }

#if __unix__ || __APPLE__
#include <stdlib.h>
#include <sys/mman.h>

static uint8_t *fence(void) {
    static uint8_t *pages;
    if (!pages) pages = mmap(0, FENCE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return pages;
}

static void lock(void) {
    if (mprotect(fence(), FENCE_BYTES, PROT_NONE)) abort();
    for (int i = 0; i < WINDOWS; i++) mprotect(window(i), WINDOW_BYTES, PROT_READ);
}

static void unlock(void) { mprotect(fence(), FENCE_BYTES, PROT_READ | PROT_WRITE); }

#else
static uint8_t *fence(void) {
    static uint8_t room[2 * FENCE_BYTES];
    return room + (-(uintptr_t)room & (FENCE_BYTES - 1));
}

#ifdef __riscv
#define CSR(instruction, value) __asm__ volatile(".option arch, +zicsr\n" instruction ", %0" : : "r"(value) : "memory")
#define PMP_END(entry, address) CSR("csrw pmpaddr" #entry, (uintptr_t)(address) >> 2)
enum { GAP = 0x08, READ = 0x09, ALL = 0x0F, MPRV = 1 << 17, MPP = 3 << 11 };

/* Each entry of the PMP starts where the one before ends. MPRV makes loads and stores obey it in machine mode. */
static void lock(void) {
    PMP_END(0, fence());
    PMP_END(1, window(0));
    PMP_END(2, window(0) + WINDOW_BYTES);
    PMP_END(3, window(1));
    PMP_END(4, window(1) + WINDOW_BYTES);
    PMP_END(5, window(2));
    PMP_END(6, window(2) + WINDOW_BYTES);
    PMP_END(7, fence() + FENCE_BYTES);
    PMP_END(8, 0xF0000000);
    CSR("csrw pmpcfg0", ALL | GAP << 8 | READ << 16 | GAP << 24);
    CSR("csrw pmpcfg1", READ | GAP << 8 | READ << 16 | GAP << 24);
    CSR("csrw pmpcfg2", ALL);
    CSR("csrc mstatus", MPP);
    CSR("csrs mstatus", MPRV);
}

static void unlock(void) { CSR("csrc mstatus", MPRV); }

#else
#define MPU ((volatile uint32_t *)0xE000ED90)
enum { CONTROL = 1, NUMBER = 2, BASE = 3, EXTENT = 4, ATTRIBUTES = 12 };

static void set_region(uint32_t number, uintptr_t base, uintptr_t extent) {
    MPU[NUMBER] = number;
    MPU[BASE] = base;
    MPU[EXTENT] = extent;
}

static void set_control(uint32_t value) {
    MPU[CONTROL] = value;
    __asm__ volatile("dsb\n isb" : : : "memory");
}

static void lock(void) {
#if __ARM_ARCH >= 8 /* What no region covers cannot be touched. A region ends at its last 32 bytes. */
    enum { ENABLED = 1, READ_ONLY = 2 << 1, NORMAL_MEMORY = 0x44 };
    MPU[ATTRIBUTES] = NORMAL_MEMORY;
    set_region(WINDOWS, 0, (uintptr_t)fence() - 32 + ENABLED);
    set_region(WINDOWS + 1, (uintptr_t)fence() + FENCE_BYTES, 0xFFFFFFE0 + ENABLED);
    for (uint32_t i = 0; i < WINDOWS; i++) {
        const uintptr_t start = (uintptr_t)window((int)i);
        set_region(i, start | READ_ONLY, start + WINDOW_BYTES - 32 + ENABLED);
    }
    set_control(ENABLED);
#else /* A later region overrides an earlier one. A size is given by its logarithm, less one. */
    enum { ENABLED = 1, ELSEWHERE_AS_USUAL = 4, READ_ONLY = 6 << 24, NORMAL_MEMORY = 1 << 17 };
    set_region(0, (uintptr_t)fence(), (__builtin_ctz(FENCE_BYTES) - 1) << 1 | ENABLED);
    for (uint32_t i = 0; i < WINDOWS; i++) {
        const uint32_t size = (__builtin_ctz(WINDOW_BYTES) - 1) << 1;
        set_region(1 + i, (uintptr_t)window((int)i), READ_ONLY | NORMAL_MEMORY | size | ENABLED);
    }
    set_control(ENABLED | ELSEWHERE_AS_USUAL);
#endif
}

static void unlock(void) { set_control(0); }
#endif
#endif
