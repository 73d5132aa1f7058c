// Every instruction of cuda/cluster.cuh in one small kernel. It is compiled, and never run.
#include "cluster.cuh"

__global__ void transfer(const uint4* source, uint4* result, int bytes) {
  namespace cuda = onepass::cuda;
  extern __shared__ uint4 held[];
  __shared__ cuda::Arrival arrival;
  arrival.open(2 * bytes);
  arrival.fetch(held, source + cuda::cluster_index(), bytes);
  arrival.fetch_once(held + 1, source, bytes);
  cuda::prefetch(source + 1, bytes);
  cuda::announce_to_cluster();
  cuda::wait_for_cluster();
  __shared__ std::array<uint4, 2> pair;
  arrival.send(cuda::rank_in_cluster() ^ 1, &pair, {source[0], source[1]});
  arrival.wait();
  result[0] = held[0];
  result[1] = pair[0];
}
