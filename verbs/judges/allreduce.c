/* Sums vectors of each size up to 4 MiB over all ranks, and checks every element. */
#include <mpi.h>

enum { MOST = 1 << 20 };
static int mine[MOST], sum[MOST];

int main(int argc, char **argv) {
	int rank, ranks;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= MOST; count *= 4) {
		for (int i = 0; i < count; i++)
			mine[i] = i + count * rank;
		MPI_Allreduce(mine, sum, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++)
			if (sum[i] != i * ranks + count * (ranks * (ranks - 1) / 2))
				MPI_Abort(MPI_COMM_WORLD, 1);
	}
	return MPI_Finalize();
}
