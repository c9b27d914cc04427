// Turns the step's keys, and stores them and its values in the cache. A block takes one row. Constants: THREADS,
// FEWEST_ROWS.
#include "cache.cuh"

KERNEL(AttentionArgs, THREADS) {
  await_previous_launch();
  const int row = blockIdx.x;
  const RowInfo info = args.step->rows[row];
  if (info.span_rows < FEWEST_ROWS) return;
  const u32 page = args.step->pages[info.first_page + info.position / PAGE_POSITIONS];
  for (int i = threadIdx.x; i < KV_HEADS * HEAD_PAIRS; i += THREADS) {
    const int head = i / HEAD_PAIRS, pair = i % HEAD_PAIRS, slot = info.position % PAGE_POSITIONS;
    const f32x2 key = head_pair(args.rope, args.keys, KV_HEADS, row, head, pair);
    const f32x2 value = head_pair({}, args.values, KV_HEADS, row, head, pair);
    u8* sheet = sheet_of(args, page, head);
    Cache::store(sheet, slot, pair, within_range(args, turned(key, head_turn(args, pair, info.position))));
    Cache::store(sheet + Cache::SHEET_BYTES, slot, pair, within_range(args, value));
  }
}
