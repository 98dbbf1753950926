// Many copies in one launch. Either end may be page-locked host memory.

struct Copy {
  const u8* source;
  u8* result;
  i64 bytes;
};

struct CopyArguments {
  const Copy* copies;
  int blocks_per_copy;
};

struct alignas(16) Chunk { u32 words[4]; };

KERNEL copy(const CopyArguments a) {
  const Copy job = a.copies[blockIdx.x / a.blocks_per_copy];
  const int part = blockIdx.x % a.blocks_per_copy;
  const bool aligned = (u64(job.source) | u64(job.result)) % sizeof(Chunk) == 0;
  const i64 share = (job.bytes / a.blocks_per_copy / sizeof(Chunk) + 1) * sizeof(Chunk);
  const i64 first = part * share, last = first + share < job.bytes ? first + share : job.bytes;
  const i64 chunks = aligned && last > first ? (last - first) / sizeof(Chunk) : 0;
  for (i64 i = threadIdx.x; i < chunks; i += BLOCK)
    reinterpret_cast<Chunk*>(job.result + first)[i] =
        reinterpret_cast<const Chunk*>(job.source + first)[i];
  for (i64 i = first + chunks * sizeof(Chunk) + threadIdx.x; i < last; i += BLOCK)
    job.result[i] = job.source[i];
}
