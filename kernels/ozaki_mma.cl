// A block of an integer product by mma.sync, for NVIDIA's sm_80 and later. See ozaki_products.cl.
//
// A warp owns 64 x 64 of the block. A stage of local memory holds a slab of A and the slabs of B
// for 64 of k. Asynchronous copies fill the later stages, and one set of fragments loads while
// the other multiplies.
//
// Parameters
//   STAGES   the stages in local memory

#define GROUP_ITEMS (STRIP / 64 * (BLOCK_COLUMNS / 64) * 32)
#define STAGE_CHUNKS (SLAB + BLOCK_COLUMNS * CHUNKS)
#define STAGE_BYTES (STAGE_CHUNKS * 16)
#define LOCAL_CHUNKS (STAGES * STAGE_CHUNKS)

// A warp's operands for 32 of k: four times 16 rows of A, and four times 16 columns of B.
typedef struct {
  uint a[4][4], b[4][4];
} fragments_t;

INLINE void start_pipeline(__local uint4* memory) {}
INLINE int next_job(__global uint* counter, int jobs, __local uint4* memory, uint* steps_done) {
  return jobs;  // every job has a work-group of its own
}

// Starts this work-item's copies for one step. Past the last step, their group is empty.
INLINE void fill_stage(uint stage, __global const uint4* a, __global const uint4* b, int step,
                       int steps) {
  UNROLL for (int first = 0; first < STAGE_CHUNKS; first += GROUP_ITEMS) {
    __global const uint4* strip = first < SLAB ? a : b + (first / SLAB - 1) * steps * SLAB;
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3;\n"
                 "@p cp.async.cg.shared.global [%0], [%1], 16; }"
                 ::"r"(stage + first * 16), "l"(strip + (size_t)step * SLAB + first % SLAB),
                 "r"(step), "r"(steps) : "memory");
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until the group's copies have arrived, but for those of the last `pending` steps.
#define AWAIT_STAGE(pending)                                          \
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");  \
  barrier(CLK_LOCAL_MEM_FENCE)

INLINE void load_matrices(uint* to, uint address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// Loads the first (0) or the second (1) 32 of k from a stage.
INLINE void load_fragments(fragments_t* to, uint stage, int part) {
  const int warp = get_local_id(0) / 32, lane = get_local_id(0) % 32;
  const int row = warp / (BLOCK_COLUMNS / 64) * 64 + lane % 16;
  const int column = warp % (BLOCK_COLUMNS / 64) * 64 + lane / 16 * 8 + lane % 8;
  const uint a = stage + swizzled(row, 2 * part + lane / 16) * 16;
  const uint b = stage + (SLAB + swizzled(column, 2 * part + lane / 8 % 2)) * 16;
  UNROLL for (int i = 0; i < 4; i++) {
    load_matrices(to->a[i], a + i * 16 * STEP);
    load_matrices(to->b[i], b + i * 16 * STEP);
  }
}

INLINE void multiply_fragments(uint* sums, const fragments_t* from) {
  UNROLL for (int i = 0; i < 4; i++)
    UNROLL for (int turn = 0; turn < 8; turn++) {
      const int j = i % 2 ? 7 - turn : turn;  // back and forth, so that neighbours share an operand
      const uint *a = from->a[i], *b = from->b[j / 2] + j % 2 * 2;
      uint* c = sums + (i * 8 + j) * 4;
      asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 "
                   "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
                   : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
}

INLINE bool multiply_block(uint* sums, __global const uint4* a, __global const uint4* b, int steps,
                           __local uint4* memory, uint* steps_done) {
  const uint item = get_local_id(0), first_stage = LOCAL_ADDRESS(memory);
  a += item;
  b += item;
  UNROLL for (int step = 0; step < STAGES; step++)
    fill_stage(first_stage + step * STAGE_BYTES + item * 16, a, b, step, steps);
  UNROLL for (int i = 0; i < 128; i++) sums[i] = 0;

  fragments_t even, odd;
  uint stage = first_stage;
  AWAIT_STAGE(STAGES - 1);
  load_fragments(&even, stage, 0);
  NO_UNROLL for (int step = 0; step < steps; step++) {
    load_fragments(&odd, stage, 1);
    multiply_fragments(sums, &even);
    AWAIT_STAGE(STAGES - 2);  // the next stage is full, and every warp has read this one
    const uint vacant = stage;
    stage = stage == first_stage + (STAGES - 1) * STAGE_BYTES ? first_stage : stage + STAGE_BYTES;
    load_fragments(&even, stage, 0);
    fill_stage(vacant + item * 16, a, b, step + STAGES, steps);
    multiply_fragments(sums, &odd);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return true;
}
