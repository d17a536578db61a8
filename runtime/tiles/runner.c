/* Choose the tiles of one run, share them among threads, and run the program on each. */
#include <fenv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tiles.h"

#ifdef _WIN32 /* Microsoft's compiler lacks GCC's builtins. */
#include <windows.h>
#define __atomic_fetch_add(place, value, order) InterlockedExchangeAdd(place, value)
#define __atomic_fetch_or(place, value, order) InterlockedOr(place, value)
#define __builtin_prefetch(address, ...) PreFetchCacheLine(PF_TEMPORAL_LEVEL_2, address)
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define HAS(set, axis) ((set) >> (axis) & 1)

#define CACHE_LINE 64
#define STAGGER (9 * CACHE_LINE) /* A processor confuses addresses that are about 4096 bytes apart. */
#define SHORT_ROW 8 /* Below this, calling an inner loop takes longer than running it. */
#define MANY 65536 /* With fewer elements, the arrays are likely to be in the cache. */
#define WIDE_ROW 256 /* From here on, the call hardly matters. */

EXPORTED Parallel *parallel;

/* How one instruction walks over a tile. The inner loop does dim 0, and we do the others. */
typedef struct {
    int dims;
    intptr_t counts[MAX_AXES], steps[MAX_AXES][MAX_OPERANDS];
} Walk;

typedef struct {
    const Program *program;
    const Array *arrays;
    int axes;
    const intptr_t *sizes;
    intptr_t extents[MAX_AXES], tiles; /* A tile at an edge may be smaller. */
    char *memory;                      /* for each part: its walks, its pointers, its scratch */
    intptr_t part_bytes;
    long parts, next_part, errors;
    bool fetches_ahead, wants_errors; /* Only NumPy warns of floating-point errors. */
} Run;

static int float_errors(void) {
    int raised = fetestexcept(FE_DIVBYZERO | FE_OVERFLOW | FE_INVALID);
    return (raised & FE_DIVBYZERO ? 1 : 0) | (raised & FE_OVERFLOW ? 2 : 0) | (raised & FE_INVALID ? 8 : 0);
}

/* Planning */

/* Whether some array lies in memory across the innermost axis, as a transposed one does. */
static bool is_walked_across(const Run *run) {
    int inner = run->axes - 1;
    for (int number = 0; number < run->program->given; number++) {
        const intptr_t *steps = run->arrays[number].steps;
        for (int axis = 0; axis < inner && imaxabs(steps[inner]) >= CACHE_LINE; axis++) {
            if (steps[axis] && imaxabs(steps[axis]) < CACHE_LINE) return true;
        }
    }
    return false;
}

/* Inner axes stay whole while there is room, so that the inner loops get long rows. */
static void choose_tiles(Run *run) {
    const Program *program = run->program;
    intptr_t room = program->tile;
    for (int axis = 0; axis < run->axes; axis++) {
        if (HAS(program->whole, axis)) room /= run->sizes[axis];
    }
    run->tiles = 1;
    for (int axis = run->axes - 1; axis >= 0; axis--) {
        intptr_t size = run->sizes[axis], most = MAX(room, 1);
        run->extents[axis] = size;
        if (HAS(program->whole, axis)) continue;
        if (axis == run->axes - 1) most = is_walked_across(run) ? CACHE_LINE : MAX(most, WIDE_ROW);
        intptr_t extent = DIVIDE_UP(size, DIVIDE_UP(size, most));
        if (axis == run->axes - 1) extent = DIVIDE_UP(extent, CACHE_LINE) * CACHE_LINE;
        run->extents[axis] = MIN(extent, size);
        run->tiles *= DIVIDE_UP(size, run->extents[axis]);
        room /= run->extents[axis];
    }
}

/* The size of an array's tile if that is one stretch of memory, and otherwise 0. */
static intptr_t stretch_of(const Run *run, const Array *array, Kind kind) {
    intptr_t bytes = kind.itemsize;
    for (int axis = run->axes - 1; axis >= 0; axis--) {
        if (run->extents[axis] > 1 && array->steps[axis] != bytes) return 0;
        bytes *= run->extents[axis];
    }
    return bytes;
}

/* Until a part adds its own memory, the start of a scratch array is an offset. */
static intptr_t lay_out_scratch(const Run *run, Array *arrays, intptr_t offset) {
    for (int number = run->program->given; number < run->program->arrays; number++) {
        Kind kind = run->program->kinds[number];
        offset = DIVIDE_UP(offset, CACHE_LINE) * CACHE_LINE + STAGGER;
        arrays[number] = (Array){.start = (char *)offset};
        intptr_t bytes = kind.itemsize;
        for (int axis = run->axes - 1; axis >= 0; axis--) {
            if (!HAS(kind.axes, axis)) continue;
            arrays[number].steps[axis] = bytes;
            bytes *= run->extents[axis];
        }
        offset += bytes;
    }
    return DIVIDE_UP(offset, CACHE_LINE) * CACHE_LINE;
}

/* If the rows are very short, or if an operand takes a new line of the cache for each element. */
static bool is_better_walked_across(const Instruction *instruction, const Walk *walk) {
    intptr_t longest[2] = {0};
    for (int dim = 0; dim < 2; dim++) {
        for (int i = 0; i < instruction->count; i++) longest[dim] = MAX(longest[dim], imaxabs(walk->steps[dim][i]));
    }
    if (walk->counts[0] < SHORT_ROW) return walk->counts[1] > walk->counts[0];
    return walk->counts[1] >= SHORT_ROW && longest[0] >= CACHE_LINE && longest[0] > longest[1];
}

/* Two axes become one dim wherever every operand runs on from the inner into the outer. */
static void plan_walk(const Run *run, const Instruction *instruction, const intptr_t *extents, Walk *walk) {
    intptr_t varying = 0;
    for (int i = 0; i < instruction->count; i++) varying |= run->program->kinds[instruction->operands[i]].axes;
    walk->dims = 0, walk->counts[0] = 1;
    memset(walk->steps[0], 0, sizeof walk->steps[0]);
    for (int axis = run->axes - 1; axis >= 0; axis--) {
        if (!HAS(varying, axis) || extents[axis] == 1) continue;
        int last = walk->dims - 1;
        bool runs_on = last >= 0;
        for (int i = 0; i < instruction->count; i++) {
            intptr_t step = walk->steps[last + 1][i] = run->arrays[instruction->operands[i]].steps[axis];
            runs_on = runs_on && step == walk->steps[last][i] * walk->counts[last];
        }
        if (runs_on) walk->counts[last] *= extents[axis];
        else walk->counts[walk->dims++] = extents[axis];
    }
    if (walk->dims > 1 && is_better_walked_across(instruction, walk)) {
        Walk old = *walk;
        for (int dim = 0; dim < 2; dim++) {
            walk->counts[dim] = old.counts[1 - dim];
            memcpy(walk->steps[dim], old.steps[1 - dim], sizeof old.steps[0]);
        }
    }
}

/* Running */

static void run_walk(const Instruction *instruction, const Walk *walk, int dim, char *const *starts) {
    char *operands[MAX_OPERANDS];
    for (intptr_t turn = 0; turn < walk->counts[dim]; turn++) {
        for (int i = 0; i < instruction->count; i++) operands[i] = starts[i] + turn * walk->steps[dim][i];
        if (dim > 1) run_walk(instruction, walk, dim - 1, operands);
        else instruction->loop(operands, walk->counts, walk->steps[0], instruction->data);
    }
}

/* A pass that waits for memory computes nothing meanwhile, and the later passes read none. So each
 * pass asks for its share of the next tile, in the arrays where that follows this one. */
static void fetch_ahead(const Run *run, char *const *starts, int place) {
    for (int number = 0; number < run->program->given; number++) {
        const Array *array = &run->arrays[number];
        const char *first = starts[number] + array->next_tile + place * array->share;
        for (intptr_t at = 0; at < array->share; at += CACHE_LINE) __builtin_prefetch(first + at, 0, 2);
    }
}

/* Neighbouring tiles go to one thread, so that two do not wait for the same fresh page. */
static int run_part(const Run *run, int part) {
    const Program *program = run->program;
    char *memory = run->memory + part * run->part_bytes;
    const Instruction *instructions = (const Instruction *)(program->kinds + program->arrays);
    Walk *walks = (Walk *)memory;
    char **starts = (char **)(walks + program->length);
    for (int number = program->given; number < program->arrays; number++) {
        starts[number] = memory + (intptr_t)run->arrays[number].start;
    }
    intptr_t extents[MAX_AXES] = {0}, corner[MAX_AXES];
    intptr_t first = run->tiles * part / run->parts, end = run->tiles * (part + 1) / run->parts;
    for (intptr_t rest = first, axis = run->axes - 1; axis >= 0; axis--) {
        intptr_t count = DIVIDE_UP(run->sizes[axis], run->extents[axis]);
        corner[axis] = rest % count * run->extents[axis], rest /= count;
    }
    int errors = 0;
    if (float_errors()) feclearexcept(FE_ALL_EXCEPT);
    for (intptr_t tile = first; tile < end; tile++) {
        bool is_new_shape = tile == first;
        for (int axis = 0; axis < run->axes; axis++) {
            intptr_t extent = MIN(run->extents[axis], run->sizes[axis] - corner[axis]);
            is_new_shape |= extent != extents[axis], extents[axis] = extent;
        }
        for (int number = 0; number < program->given; number++) {
            const Array *array = &run->arrays[number];
            intptr_t offset = part * array->part_step;
            for (int axis = 0; axis < run->axes; axis++) offset += corner[axis] * array->steps[axis];
            starts[number] = (char *)((intptr_t)array->start + offset);
        }
        for (int place = 0; place < program->length; place++) {
            const Instruction *instruction = &instructions[place];
            Walk *walk = &walks[place];
            char *operands[MAX_OPERANDS];
            if (run->fetches_ahead) fetch_ahead(run, starts, place);
            if (is_new_shape) plan_walk(run, instruction, extents, walk);
            for (int i = 0; i < instruction->count; i++) operands[i] = starts[instruction->operands[i]];
            if (walk->dims > 1) run_walk(instruction, walk, walk->dims - 1, operands);
            else instruction->loop(operands, walk->counts, walk->steps[0], instruction->data);
            if (run->wants_errors) errors |= float_errors(); /* Some loops clear them. */
        }
        for (int axis = run->axes - 1; axis >= 0; axis--) {
            if ((corner[axis] += run->extents[axis]) < run->sizes[axis]) break;
            corner[axis] = 0;
        }
    }
    return errors;
}

void run_parts(void *argument) {
    Run *run = argument;
    for (int part; (part = __atomic_fetch_add(&run->next_part, 1, __ATOMIC_RELAXED)) < run->parts;) {
        __atomic_fetch_or(&run->errors, run_part(run, part), __ATOMIC_RELAXED);
    }
}

int run_program(const Program *program, int axes, const intptr_t *sizes, Array *arrays, int threads) {
    bool has_tensors = false;
    for (int number = 0; number < program->passed; number++) has_tensors |= arrays[number].is_tensor;
    Run run = {.program = program, .arrays = arrays, .axes = axes, .sizes = sizes, .wants_errors = !has_tensors};
    intptr_t elements = 1;
    for (int axis = 0; axis < axes; axis++) elements *= sizes[axis];
    if (elements <= 0) return 0;
    choose_tiles(&run);
    run.parts = MAX(1, MIN(MIN(threads, run.tiles), elements / program->grain));
    run.fetches_ahead = elements >= MANY && program->length > 2;
    for (int number = 0; run.fetches_ahead && number < program->given; number++) {
        arrays[number].next_tile = stretch_of(&run, &arrays[number], program->kinds[number]);
        arrays[number].share = arrays[number].next_tile / program->length;
    }
    run.part_bytes = lay_out_scratch(&run, arrays, program->length * sizeof(Walk) + program->arrays * sizeof(char *));
    char *memory = malloc(run.parts * run.part_bytes + CACHE_LINE);
    if (!memory) return -1;
    run.memory = memory + -(uintptr_t)memory % CACHE_LINE;
    if (run.parts <= 1) run_parts(&run);
    /* Always the whole team: OpenMP ends the workers that a smaller one leaves out. */
    else if (has_tensors && parallel) parallel(run_parts, &run, threads, 0);
    else with_helpers(&run, run.parts);
    free(memory);
    return run.errors;
}
