/* The least program that needs what generated C needs: the C library, libgcc, the core's extensions, and files. */
#include <string.h>

#include "exchange.h"

int main(void) {
    static unsigned char given[4], copy[4];
    volatile uint32_t size = sizeof given;
    volatile float number = 3.0f;
    number /= (float)size;
#ifdef __ARM_FEATURE_MVE
    __asm__ volatile("vadd.i32 q0, q0, q0" : : : "d0", "d1"); /* Some versions of QEMU have the board, but no Helium. */
#endif
    if (!receive(given, size)) return 1;
    memcpy(copy, given, size);
    send(copy, size);
    return 0;
}
