/* A QEMU plugin that counts how often each basic block runs during inference, and what its accesses to memory cost.
 *
 * Layers share kernels, so a block has a counter for each call of the model and each call site: the last instruction
 * that ran in the model's run function. The macros come from `block_counts.py`, whose `BlockCount` is a line of
 * block_counts.txt.
 *
 * Distributions do not ship QEMU's plugin header, so the few functions that are needed are declared here.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "flash_cache.h"

typedef uint64_t plugin;
#if API_VERSION >= 7 /* Callbacks no longer get the plugin's id, and all of them get data of its own. */
void qemu_plugin_register_vcpu_tb_trans_cb(plugin, void (*)(void *, void *), void *);
void qemu_plugin_register_atexit_cb(plugin, void (*)(void *), void *);
#else
void qemu_plugin_register_vcpu_tb_trans_cb(plugin, void (*)(plugin, void *));
void qemu_plugin_register_atexit_cb(plugin, void (*)(plugin, void *), void *);
#endif
void qemu_plugin_register_vcpu_tb_exec_cb(void *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_mem_cb(void *, void (*)(unsigned, uint32_t, uint64_t, void *), int, int, void *);
size_t qemu_plugin_tb_n_insns(const void *);
void *qemu_plugin_tb_get_insn(const void *, size_t);
uint64_t qemu_plugin_insn_vaddr(const void *);
size_t qemu_plugin_insn_size(const void *);
unsigned qemu_plugin_mem_size_shift(uint32_t);
enum { NO_REGISTERS = 0, LOADS_AND_STORES = 3 };

int qemu_plugin_version = API_VERSION;

typedef struct counter {
    uint64_t call, call_site, runs, taken, code_misses, constant_misses, unaligned;
    struct counter *next;
} counter;

typedef struct block {
    uint64_t first, last; /* The addresses of its first and last instruction. */
    uint64_t end;         /* The address after it. */
    counter *counters;    /* The newest first. */
    struct block *next;
} block;

static block *blocks;
static uint64_t calls;
static uint64_t call_site;       /* Zero outside the inference. */
static counter *running_counter; /* That of the block that is running, or NULL outside the inference. */
static flash_cache *code_cache, *constant_cache;

static int is_in_harness(uint64_t address) { return address >= HARNESS_START && address < HARNESS_END; }

static counter *counter_for_call_site(block *owner) {
    for (counter *known = owner->counters; known && known->call == calls; known = known->next)
        if (known->call_site == call_site) return known;
    counter *added = malloc(sizeof *added);
    if (!added) abort();
    *added = (counter){.call = calls, .call_site = call_site, .next = owner->counters};
    owner->counters = added;
    return added;
}

static int falls_through(const block *from, const block *to) {
    /* Not a test for equality, as QEMU overstates the size of the last Thumb instruction of a page. */
    return to->first > from->last && to->first <= from->end;
}

static void on_execute(unsigned cpu, void *data) {
    /* Whether a block's branch was taken shows only when the next one starts. */
    static const block *previous;
    static counter ignored;
    block *current = data;
    (void)cpu;
    if (running_counter && !falls_through(previous, current)) running_counter->taken++;
    previous = current;

    if (current->first >= RUN_START && current->first < RUN_END) {
        if (!call_site) calls++;
        call_site = current->last;
    }
    if (is_in_harness(current->first)) call_site = 0;
    if (!call_site) {
        running_counter = NULL;
        return;
    }
    running_counter = calls > WARM_UP_CALLS ? counter_for_call_site(current) : &ignored;
    running_counter->runs++;
    if (is_in_flash(current->first))
        running_counter->code_misses += read_through(code_cache, current->first, current->end);
}

/* The bus splits an unaligned access into aligned ones: two, or three for a word at an odd address. */
static uint64_t further_accesses(uint64_t address, uint64_t size) {
    if (size >= 4) return address % 2 ? 2 : address % 4 / 2;
    return address % size;
}

static void on_access(unsigned cpu, uint32_t access, uint64_t address, void *data) {
    (void)cpu, (void)data;
    if (!running_counter || (address % 4 == 0 && !is_in_flash(address))) return;
    const uint64_t size = 1u << qemu_plugin_mem_size_shift(access);
    running_counter->unaligned += further_accesses(address, size);
    if (is_in_flash(address)) running_counter->constant_misses += read_through(constant_cache, address, address + size);
}

static void instrument(void *code) {
    const size_t length = qemu_plugin_tb_n_insns(code);
    const void *first = qemu_plugin_tb_get_insn(code, 0);
    const void *last = qemu_plugin_tb_get_insn(code, length - 1);
    block *added = malloc(sizeof *added);
    if (!added) abort();
    *added = (block){.first = qemu_plugin_insn_vaddr(first), .last = qemu_plugin_insn_vaddr(last), .next = blocks};
    added->end = added->last + qemu_plugin_insn_size(last);
    blocks = added;
    qemu_plugin_register_vcpu_tb_exec_cb(code, on_execute, NO_REGISTERS, added);
    if (!WATCHES_ACCESSES || is_in_harness(added->first)) return;
    for (size_t index = 0; index < length; index++) {
        void *instruction = qemu_plugin_tb_get_insn(code, index);
        qemu_plugin_register_vcpu_mem_cb(instruction, on_access, NO_REGISTERS, LOADS_AND_STORES, NULL);
    }
}

static void write_counts(void) {
    FILE *file = fopen("block_counts.txt", "w");
    if (!file) abort();
    for (const block *each = blocks; each; each = each->next)
        for (const counter *count = each->counters; count; count = count->next) {
            const uint64_t fields[] = {
                count->call, count->call_site, each->first, each->last, count->runs, count->taken,
                count->code_misses, count->constant_misses, count->unaligned,
            };
            for (size_t index = 0; index < sizeof fields / sizeof *fields; index++)
                fprintf(file, "%" PRIu64 " ", fields[index]);
            fputc('\n', file);
        }
    fclose(file);
}

#if API_VERSION >= 7
static void on_translate(void *code, void *data) { (void)data, instrument(code); }
static void on_finish(void *data) { (void)data, write_counts(); }
static void watch_translations(plugin self) { qemu_plugin_register_vcpu_tb_trans_cb(self, on_translate, NULL); }
#else
static void on_translate(plugin self, void *code) { (void)self, instrument(code); }
static void on_finish(plugin self, void *data) { (void)self, (void)data, write_counts(); }
static void watch_translations(plugin self) { qemu_plugin_register_vcpu_tb_trans_cb(self, on_translate); }
#endif

int qemu_plugin_install(plugin self, const void *info, int argc, char **argv) {
    (void)info, (void)argc, (void)argv;
    code_cache = new_cache(CODE_CACHE);
    constant_cache = IS_UNIFIED ? code_cache : new_cache(DATA_CACHE);
    watch_translations(self);
    qemu_plugin_register_atexit_cb(self, on_finish, NULL);
    return 0;
}
