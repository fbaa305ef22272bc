/* Stands in for a QEMU that loads versions OLDEST to NEWEST of the plugin interface, and runs one block three times. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

static uint64_t instructions[] = {0x100, 0x102};
static void (*on_execute)(unsigned, void *), *block_data, *exit_data;

#if OLDEST >= 7
static void (*on_translate)(void *, void *), (*on_exit_)(void *), *translate_data;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(void *, void *), void *data) {
    on_translate = callback, translate_data = data;
}
void qemu_plugin_register_atexit_cb(uint64_t id, void (*callback)(void *), void *data) {
    on_exit_ = callback, exit_data = data;
}
#define TRANSLATE() on_translate(instructions, translate_data)
#define EXIT() on_exit_(exit_data)
#else
static void (*on_translate)(uint64_t, void *), (*on_exit_)(uint64_t, void *);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, void *)) { on_translate = callback; }
void qemu_plugin_register_atexit_cb(uint64_t id, void (*callback)(uint64_t, void *), void *data) {
    on_exit_ = callback, exit_data = data;
}
#define TRANSLATE() on_translate(1, instructions)
#define EXIT() on_exit_(1, exit_data)
#endif

void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*callback)(unsigned, void *), int flags, void *data) {
    on_execute = callback, block_data = data;
}
void qemu_plugin_register_vcpu_mem_cb(void) {}
unsigned qemu_plugin_mem_size_shift(uint32_t access) { return 0; }
size_t qemu_plugin_tb_n_insns(void *block) { return 2; }
void *qemu_plugin_tb_get_insn(uint64_t *block, size_t index) { return block + index; }
uint64_t qemu_plugin_insn_vaddr(uint64_t *instruction) { return *instruction; }
size_t qemu_plugin_insn_size(void *instruction) { return 2; }

int main(int argc, char **argv) {
    void *plugin = dlopen(argv[argc - 1], RTLD_NOW);
    const int version = *(int *)dlsym(plugin, "qemu_plugin_version");
    if (version < OLDEST || version > NEWEST) {
        fprintf(stderr, "qemu: Could not load plugin: plugin requires API version %d\n", version);
        return 1;
    }
    ((int (*)(uint64_t, void *, int, char **))dlsym(plugin, "qemu_plugin_install"))(1, NULL, 0, NULL);
    TRANSLATE();
    for (int run = 0; run < 3; run++) on_execute(0, block_data);
    EXIT();
    return 0;
}
