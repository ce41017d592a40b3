/* Loads a large document, keeps a small note of every tenth paragraph, and then serves light requests for a second. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PARAGRAPHS = 100000 };
#ifndef REPLY_BYTES
#define REPLY_BYTES 2000
#endif

static char *paragraphs[PARAGRAPHS], *notes[PARAGRAPHS / 10];

static void read_paragraph(int index) { paragraphs[index] = memset(malloc(600), 'p', 600); }

static void take_note(int index) { notes[index / 10] = memset(malloc(40), 'n', 40); }

static void reply(void) { free(memset(malloc(REPLY_BYTES), 'r', REPLY_BYTES)); }

int main(void)
{
    for (int index = 0; index < PARAGRAPHS; index++) {
        read_paragraph(index);
        if (index % 10 == 0)
            take_note(index);
    }
    for (int index = 0; index < PARAGRAPHS; index++)
        free(paragraphs[index]);
    for (int request = 0; request < 50000; request++) {
        reply();
        if (request % 500 == 0)
            usleep(10000);
    }
}
