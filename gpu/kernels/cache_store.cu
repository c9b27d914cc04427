// Stores the keys and values of the step's prompts in the cache. A block takes one row, and 32 threads one head.
// Constants: THREADS, and those of heads.cuh.
#include "heads.cuh"

KERNEL(AttentionArgs, THREADS) {
  constexpr int HELD = HEAD_PAIRS / 32;
  const int row = blockIdx.x;
  const RowInfo info = args.step->rows[row];
  const u32 page = info.span_rows < 2 ? 0 : args.step->pages[info.first_page + info.position / PAGE_POSITIONS];
  await_previous_launch();
  if (info.span_rows < 2) return;
  for (int head = threadIdx.x / 32; head < KV_HEADS; head += THREADS / 32) {
    HeadShare<32, HELD> shares[2];
#pragma unroll
    for (u32 role = KEY; role <= VALUE; role++) {
      shares[role].aim(args, Role(role), row, info.position, head, threadIdx.x % 32);
      shares[role].load();
    }
#pragma unroll
    for (u32 role = KEY; role <= VALUE; role++) {
      shares[role].finish(args);
      u8* sheet = sheet_of(args, page, head) + role * Cache::SHEET_BYTES;
#pragma unroll
      for (int i = 0; i < HELD; i++)
        Cache::store(sheet, u32(info.position) % PAGE_POSITIONS, shares[role].pair(i), shares[role].pairs[i]);
    }
  }
}
