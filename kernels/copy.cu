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

KERNEL copy(const CopyArguments a) {
  const Copy job = a.copies[blockIdx.x / a.blocks_per_copy];
  const i64 share = (job.bytes / a.blocks_per_copy / sizeof(Chunk) + 1) * sizeof(Chunk);
  const i64 first = blockIdx.x % a.blocks_per_copy * share, rest = job.bytes - first;
  copy_bytes(job.source + first, job.result + first, rest < share ? rest : share);
}
