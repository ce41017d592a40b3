/* Repeats a cycle that leaks with each thread or heap, for as many rounds as the lab did. */
//: needs_another_round
/* Each round frees all that it allocates, and ends the threads and heaps that it starts. So memory must level off. */
static int needs_another_round(void) {
    static long round, mapped, resident;
    alarm(60);
    if (++round == WARM_UP || round == ROUNDS) {
        move_clocks(120000000, 0), MAINTAIN;
        mapped = memory(0) * 4096 - mapped, resident = resident_bytes() - resident;
    }
    EXPECT(round < ROUNDS || IS_BOUNDED(_));
    return round < ROUNDS;
}
