// A block of an integer product by wgmma, for NVIDIA's sm_90a. See ozaki_products.cl.
//
// The block is 128 x 256. Two warpgroups multiply 64 rows each, and one more warp loads. A stage
// of local memory holds a slab of A and two of B, for 128 of k. Each stage has two mbarriers, for
// "full" and "empty", so the loading warp runs ahead, into the next block too.
//
// Local memory holds one free chunk, each stage's mbarriers and job, and from a multiple of 1024
// bytes the stages.
//
// Parameters
//   STAGES   the stages in local memory
//   SM90A    a string before each instruction that needs sm_90a. NVIDIA's OpenCL compiles for sm_90
//            only, so there it starts a comment, which the host takes out of the PTX

#define GROUP_ITEMS (256 + 32)
#define SLAB_BYTES (SLAB * 16)
#define STAGE_BYTES (3 * SLAB_BYTES)
#define LOCAL_CHUNKS ((STAGES * STAGE_BYTES + 2048) / 16)

// The addresses that belong to a step.
#define FULL(step) (LOCAL_ADDRESS(memory) + 16 + (step) % STAGES * 24)
#define EMPTY(step) (FULL(step) + 8)
#define JOB(step) (FULL(step) + 16)
#define STAGE(step) (((LOCAL_ADDRESS(memory) + 2047) & ~1023u) + (step) % STAGES * STAGE_BYTES)

INLINE void start_pipeline(__local uint4* memory) {
  const uint stage = get_local_id(0);
  if (stage < STAGES) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(FULL(stage)) : "memory");
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 8;" ::"r"(EMPTY(stage)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void await_phase(uint mbarrier, uint parity) {
  asm volatile("{ .reg .pred done;\n"
               "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra AGAIN; }" ::"r"(mbarrier), "r"(parity) : "memory");
}

INLINE void sync_warp(void) { asm volatile("bar.warp.sync 0xFFFFFFFF;" ::: "memory"); }

INLINE void arrive_as_warp(uint mbarrier) {
  if (get_local_id(0) % 32 == 0)
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

// Groups take their jobs in order from a counter. With fixed shares, groups that start late behind
// another kernel would stay apart, and share no strips in L2. The job passes through a stage of its
// own, from the loading warp to the others. The last of `jobs` increments returns the counter to 0.
INLINE int next_job(__global uint* counter, int jobs, __local uint4* memory, uint* steps_done) {
  const uint step = (*steps_done)++;
  uint taken;
  if (get_local_id(0) == 256) {
    asm volatile("atom.global.inc.u32 %0, [%1], %2;"
                 : "=r"(taken) : "l"(counter), "r"(jobs - 1) : "memory");
    await_phase(EMPTY(step), (step / STAGES + 1) % 2);
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(JOB(step)), "r"(taken) : "memory");
    arrive_as_warp(FULL(step));
  }
  sync_warp();
  await_phase(FULL(step), step / STAGES % 2);
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(taken) : "r"(JOB(step)) : "memory");
  sync_warp();
  if (get_local_id(0) < 256) arrive_as_warp(EMPTY(step));
  return get_num_groups(0) + taken;
}

INLINE void load_slab(uint to, __global const uint4* from, uint mbarrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "n"(SLAB_BYTES), "r"(mbarrier) : "memory");
}

// A matrix in local memory with the 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
INLINE ulong descriptor(uint address) {
  return (address & 0x3FFFF) >> 4 | 1UL << 16 | 64UL << 32 | 1UL << 62;
}

#define SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"

INLINE void wgmma(uint* sums, ulong a, ulong b, int accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0;\n" SM90A
               "wgmma.mma_async.sync.aligned.m64n256k32.s32.u8.u8 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,"
               TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
               "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, p;\n}"
               : SUMS_64(0), SUMS_64(64) : "l"(a), "l"(b), "r"(accumulate) : "memory");
}

INLINE bool multiply_block(uint* sums, __global const uint4* a, __global const uint4* b, int steps,
                           __local uint4* memory, uint* steps_done) {
  const uint item = get_local_id(0), first = *steps_done, end = *steps_done += steps;
  if (item >= 256) {
    if (item == 256)
      NO_UNROLL for (uint step = first; step != end; step++, a += SLAB, b += SLAB) {
        await_phase(EMPTY(step), (step / STAGES + 1) % 2);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(FULL(step)), "n"(STAGE_BYTES) : "memory");
        load_slab(STAGE(step), a, FULL(step));
        load_slab(STAGE(step) + SLAB_BYTES, b, FULL(step));
        load_slab(STAGE(step) + 2 * SLAB_BYTES, b + steps * SLAB, FULL(step));
      }
    sync_warp();
    return false;
  }

  uint step = first;
  NO_UNROLL do {
    const ulong a_matrix = descriptor(STAGE(step) + item / 128 * (SLAB_BYTES / 2));
    const ulong b_matrix = descriptor(STAGE(step) + SLAB_BYTES);
    await_phase(FULL(step), step / STAGES % 2);
    asm volatile(SM90A "wgmma.fence.sync.aligned;" ::: "memory");
    // The block's first instruction overwrites the sums, so they need no zeros.
    UNROLL for (int i = 0; i < 4; i++)
      wgmma(sums, a_matrix + 2 * i, b_matrix + 2 * i, i || step != first);
    asm volatile(SM90A "wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile(SM90A "wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step != first) arrive_as_warp(EMPTY(step - 1));
  } while (++step != end);
  asm volatile(SM90A "wgmma.wait_group.sync.aligned 0;\n" : SUMS_64(0), SUMS_64(64) :: "memory");
  arrive_as_warp(EMPTY(end - 1));
  return true;
}
