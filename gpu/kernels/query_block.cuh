// What the kernels for prompts share. A block takes some *queries* of one key head, counting its query heads within
// each position, so that they all need the same keys.
#pragma once
#include "heads.cuh"

struct Query {
  int row, position, head;
  // One past the block's end repeats the last, and has no result.
  bool is_real;
};

class Queries {
 public:
  const int kv_head;

  DEVICE Queries(const AttentionArgs& args)
      : kv_head(blockIdx.x % KV_HEADS), block(args.step->query_blocks[blockIdx.x / KV_HEADS]) {}

  DEVICE Query operator[](int index) const {
    const u32 query = smaller(block.first_query + index, block.end_query - 1);
    const int row = query / GROUP_HEADS, head = kv_head * GROUP_HEADS + query % GROUP_HEADS;
    return {block.row + row, block.position + row, head, block.first_query + index < block.end_query};
  }

  DEVICE int first_position() const { return block.position + u32(block.first_query) / GROUP_HEADS; }
  DEVICE int last_position() const { return block.position + u32(block.end_query - 1) / GROUP_HEADS; }
  DEVICE const u32* pages(const AttentionArgs& args) const { return args.step->pages + block.first_page; }

  // Leaves COUNT queries in slabs of as many rows. This thread is in one of GROUPS groups of 32 that share the work.
  template <int COUNT, int GROUPS>
  DEVICE void stage(const AttentionArgs& args, u8* slabs, int group) const {
    constexpr int HELD = HEAD_PAIRS / 32, OWN = COUNT / GROUPS, AT_ONCE = smaller(OWN, 16 / HELD);
#pragma unroll 1
    for (int first = group * OWN; first < (group + 1) * OWN; first += AT_ONCE) {
      HeadShare<32, HELD> shares[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const Query query = (*this)[first + i];
        shares[i].aim(args, QUERY, query.row, query.position, query.head, threadIdx.x % 32);
        shares[i].load();
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        shares[i].finish(args);
#pragma unroll
        for (int held = 0; held < HELD; held++)
          slab_pair(slabs, COUNT, first + i, shares[i].pair(held)) = ggml_cuda_cast<Pair>(shares[i].pairs[held]);
      }
    }
  }

 private:
  const QueryBlock block;
};
