// For tests: runs the blocks one after another, each on BLOCK threads.

struct Lane {
  const ARGUMENTS* arguments;
  int blocks, index;
};

static void* run_lane(void* argument) {
  const Lane* lane = static_cast<Lane*>(argument);
  threadIdx.x = lane->index;
  for (blockIdx.x = 0; blockIdx.x < lane->blocks; ++blockIdx.x) {
    ENTRY(*lane->arguments);
    __syncthreads();
  }
  return nullptr;
}

extern "C" void launch(const ARGUMENTS* arguments, int blocks, int) {
  pthread_t threads[BLOCK];
  Lane lanes[BLOCK];
  pthread_barrier_init(&barrier, nullptr, BLOCK);
  for (int i = 0; i < BLOCK; ++i) {
    lanes[i] = {arguments, blocks, i};
    pthread_create(&threads[i], nullptr, run_lane, &lanes[i]);
  }
  for (pthread_t thread : threads) pthread_join(thread, nullptr);
  pthread_barrier_destroy(&barrier);
}
