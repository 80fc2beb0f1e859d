/* This harness lets Python drive peer.c a step at a time, and read what it wrote. */
#define main run_alone
#include "peer.c"

const int clusters = N;

void start(void) {
    build_table();
    for (int i = 0; i < N; i++) state[i] = START, total[i] = 0, rng[i] = i * 0x9E3779B97F4A7C15ull + 1;
}

__attribute__((flatten)) void step_all(void) {
    for (int i = 0; i < N; i++) step(i);
}
