/* The tile runner: it does what `codegen/support/tiles.py` does in Python, without the GIL.
 *
 * Every NumPy ufunc is a shell around an *inner loop*, a C function that handles one row of
 * elements. A *program* is a list of calls to such loops. The runner cuts a kernel's loops into
 * tiles that fit the first-level cache, and runs the whole program on each.
 *
 *     module.c   reads a program, and the arguments of each run, from Python
 *     runner.c   chooses the tiles and runs them, on several threads
 *     helpers.c  the threads for kernels on NumPy's arrays; those on tensors run on torch's
 *     loops.c    the inner loops that NumPy lacks
 */
#ifndef MINIDYNAMO_TILES_H
#define MINIDYNAMO_TILES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_AXES 8
#define MAX_OPERANDS 4

/* `steps` are in bytes, and the last operand is the result. */
typedef void Loop(char **operands, const intptr_t *count, const intptr_t *steps, void *data);

typedef unsigned Axes; /* a set, with a bit for each */

/* What is known of an array before the program runs. */
typedef struct {
    intptr_t itemsize;
    Axes axes; /* those that it varies along */
} Kind;

typedef struct {
    Loop *loop;
    void *data;
    int count, operands[MAX_OPERANDS]; /* the numbers of arrays */
} Instruction;

typedef struct {
    int given, arrays; /* The first `given` arrays come with each run. The others are scratch. */
    Kind *kinds;
    int length;
    Instruction *instructions;
    Axes whole;       /* those that no tile may cut */
    intptr_t tile;    /* about how many elements a tile has */
    intptr_t grain;   /* the least number of elements that are worth a thread */
} Program;

typedef struct {
    char *start;
    intptr_t steps[MAX_AXES];
    intptr_t part_step; /* If not 0, each thread has a copy of its own, this far from the last. */
    intptr_t next_tile, share; /* How far ahead to fetch, and how much in each pass. Both may be 0. */
} Array;

/* GOMP_parallel, which is what a compiler turns `#pragma omp parallel` into. */
typedef void Parallel(void (*task)(void *), void *argument, unsigned threads, unsigned flags);
extern Parallel *parallel;

/* `with_helpers` calls `run_parts` here, and on up to `threads - 1` helpers that wake in time. */
void run_parts(void *run);
void with_helpers(void *run, int threads);

/* Returns the floating-point errors in NumPy's coding. It fills in the scratch among `arrays`, and
 * returns -1 if there is no memory for it. */
int run_program(const Program *program, int axes, const intptr_t *sizes, Array *arrays, int threads, bool has_tensors);

typedef struct {
    const char *name;
    Loop *versions[3]; /* for any processor, for one with AVX2, and for one with AVX-512 */
} NamedLoop;

extern const NamedLoop own_loops[];
int best_version(void);

#endif
