/* The tile runner: it does what `codegen/support/tiles.py` does in Python, without the GIL.
 *
 * Every NumPy ufunc is a shell around an *inner loop*, a C function that handles one row of
 * elements. A *program* is a list of calls to such loops. The runner cuts a kernel's loops into
 * tiles that fit the first-level cache, and runs the whole program on each.
 *
 *     module.c   reads the arguments of each run from Python
 *     runner.c   chooses the tiles and runs them, on several threads
 *     helpers.c  the threads for kernels on NumPy's arrays; those on tensors run on torch's
 *     loops.c    the inner loops that NumPy lacks
 */
#ifndef MINIDYNAMO_TILES_H
#define MINIDYNAMO_TILES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32 /* Python finds these by name, with ctypes. */
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

#define MAX_AXES 8
#define MAX_OPERANDS 4

/* `steps` are in bytes, and the last operand is the result. */
typedef void Loop(char **operands, const intptr_t *count, const intptr_t *steps, void *data);

/* `tile_programs.py` packs the next three. This is what is known of an array before a run. */
typedef struct {
    intptr_t itemsize;
    intptr_t axes;    /* those that it varies along: a set, with a bit for each */
    char constant[8]; /* its one element, if it is a constant */
} Kind;

typedef struct {
    Loop *loop;
    void *data;
    intptr_t count, operands[MAX_OPERANDS]; /* the numbers of arrays */
} Instruction;

typedef struct {
    int passed, given, arrays; /* Arrays are passed to each run, then constants up to `given`, then scratch. */
    int length;     /* how many instructions follow the kinds */
    intptr_t whole; /* the axes that no tile may cut */
    intptr_t tile;  /* about how many elements a tile has */
    intptr_t grain; /* the least number of elements that are worth a thread */
    Kind kinds[];
} Program;

typedef struct {
    char *start;
    intptr_t steps[MAX_AXES];
    intptr_t part_step; /* If not 0, each thread has a copy of its own, this far from the last. */
    bool is_tensor;
    intptr_t next_tile, share; /* How far ahead to fetch, and how much in each pass. Both may be 0. */
} Array;

/* GOMP_parallel, which is what a compiler turns `#pragma omp parallel` into. */
typedef void Parallel(void (*task)(void *), void *argument, unsigned threads, unsigned flags);
extern EXPORTED Parallel *parallel;

/* `with_helpers` calls `run_parts` here, and on up to `threads - 1` helpers that wake in time. */
void run_parts(void *run);
void with_helpers(void *run, int threads);

/* Returns the floating-point errors in NumPy's coding. It fills in the scratch among `arrays`, and
 * returns -1 if there is no memory for it. */
int run_program(const Program *program, int axes, const intptr_t *sizes, Array *arrays, int threads);

#endif
