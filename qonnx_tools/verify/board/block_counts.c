/* A QEMU plugin that counts how often each basic block runs during one inference.
 *
 * Layers share kernels, so a block has a counter for each call site: the last instruction that ran in the model's run
 * function. The bounds of that function and of the harness come from the command line. A line of block_counts.txt
 * holds a call site, a block's first and last instruction, its runs, and how many of those ended in a taken branch.
 *
 * Distributions do not ship QEMU's plugin header, so the few functions that are needed are declared here.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef uint64_t plugin;
void qemu_plugin_register_vcpu_tb_trans_cb(plugin, void (*)(plugin, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_atexit_cb(plugin, void (*)(plugin, void *), void *);
size_t qemu_plugin_tb_n_insns(const void *);
void *qemu_plugin_tb_get_insn(const void *, size_t);
uint64_t qemu_plugin_insn_vaddr(const void *);
size_t qemu_plugin_insn_size(const void *);

int qemu_plugin_version = API_VERSION;

typedef struct counter {
    uint64_t call_site, runs, taken;
    struct counter *next;
} counter;

typedef struct block {
    uint64_t first, last; /* The addresses of its first and last instruction. */
    uint64_t end;         /* The address after it. */
    counter *counters;
    struct block *next;
} block;

static block *blocks;
static uint64_t call_site; /* Zero outside the inference. */

static counter *counter_for_call_site(block *owner) {
    for (counter *known = owner->counters; known; known = known->next)
        if (known->call_site == call_site) return known;
    counter *added = malloc(sizeof *added);
    if (!added) abort();
    *added = (counter){.call_site = call_site, .next = owner->counters};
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
    static counter *previous_counter;
    block *current = data;
    (void)cpu;
    if (previous_counter && !falls_through(previous, current)) previous_counter->taken++;

    if (current->first >= RUN_START && current->first < RUN_END) call_site = current->last;
    if (current->first >= HARNESS_START && current->first < HARNESS_END) call_site = 0;
    counter *current_counter = call_site ? counter_for_call_site(current) : NULL;
    if (current_counter) current_counter->runs++;
    previous = current;
    previous_counter = current_counter;
}

static void on_translate(plugin self, void *code) {
    const void *first = qemu_plugin_tb_get_insn(code, 0);
    const void *last = qemu_plugin_tb_get_insn(code, qemu_plugin_tb_n_insns(code) - 1);
    block *added = malloc(sizeof *added);
    (void)self;
    if (!added) abort();
    *added = (block){.first = qemu_plugin_insn_vaddr(first), .last = qemu_plugin_insn_vaddr(last), .next = blocks};
    added->end = added->last + qemu_plugin_insn_size(last);
    blocks = added;
    qemu_plugin_register_vcpu_tb_exec_cb(code, on_execute, 0, added);
}

static void write_counts(plugin self, void *data) {
    FILE *file = fopen("block_counts.txt", "w");
    (void)self, (void)data;
    if (!file) abort();
    for (const block *each = blocks; each; each = each->next)
        for (const counter *count = each->counters; count; count = count->next)
            fprintf(file, "%" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n",
                    count->call_site, each->first, each->last, count->runs, count->taken);
    fclose(file);
}

int qemu_plugin_install(plugin self, const void *info, int argc, char **argv) {
    (void)info, (void)argc, (void)argv;
    qemu_plugin_register_vcpu_tb_trans_cb(self, on_translate);
    qemu_plugin_register_atexit_cb(self, write_counts, NULL);
    return 0;
}
