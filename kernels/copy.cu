// Many copies in one launch. Either end may be page-locked host memory.

struct Copy {
  const u8* source;
  u8* result;
  i64 bytes;
};

struct CopyArguments {
  const Copy* copies;
  int count;
  int parts_per_copy;
  int blocks;
};

KERNEL copy(const CopyArguments a) {
  for (int part = blockIdx.x; part < a.count * a.parts_per_copy; part += a.blocks) {
    const Copy job = a.copies[part / a.parts_per_copy];
    const i64 share = (job.bytes / a.parts_per_copy / sizeof(Chunk) + 1) * sizeof(Chunk);
    const i64 first = part % a.parts_per_copy * share, rest = job.bytes - first;
    copy_bytes(job.source + first, job.result + first, rest < share ? rest : share);
  }
}
