/* File access for a program that runs on this machine. */
#include <stdio.h>

#include "exchange.h"

int receive(void *data, uint32_t size) {
    static FILE *file;
    if (!file) file = fopen("in.bin", "rb");
    return file && fread(data, 1, size, file) == size;
}

void send(const void *data, uint32_t size) {
    static FILE *file;
    if (!file) file = fopen("out.bin", "wb");
    if (file) fwrite(data, 1, size, file);
}
