// The tests' kernels, as both OpenCL C and CUDA C. `sources.rs` has their host twins.

#ifdef __OPENCL_VERSION__
#define KERNEL kernel void
#define GLOBAL global
#define SHARED local
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)
#define X get_global_id(0)
#define Y get_global_id(1)
#define Z get_global_id(2)
#define WIDTH get_global_size(0)
#define HEIGHT get_global_size(1)
#define LANE get_local_id(0)
#define LANES get_local_size(0)
typedef ulong u64;
#else
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define SHARED __shared__
#define SYNC __syncthreads()
#define X (blockIdx.x * blockDim.x + threadIdx.x)
#define Y (blockIdx.y * blockDim.y + threadIdx.y)
#define Z (blockIdx.z * blockDim.z + threadIdx.z)
#define WIDTH (gridDim.x * blockDim.x)
#define HEIGHT (gridDim.y * blockDim.y)
#define LANE threadIdx.x
#define LANES blockDim.x
typedef unsigned int uint;
typedef unsigned long long u64;
#endif

KERNEL blend(GLOBAL uint *out, GLOBAL const uint *in, uint salt) {
    out[X] = (out[X] * 31u + (in[X] ^ (in[X] >> 7))) ^ salt;
}

KERNEL advance(GLOBAL uint *state, uint by) { state[X] = state[X] * 3u + by; }

KERNEL locate(GLOBAL uint *out) { out[(Z * HEIGHT + Y) * WIDTH + X] += 1u + (X << 20 | Y << 10 | Z); }

typedef struct { u64 wide; uint words[6]; } Record;

KERNEL unpack(GLOBAL uint *out, Record record, unsigned char small, float real, u64 wide) {
    out[0] = (uint)(record.wide >> 32) + record.words[5];
    out[1] = small;
    out[2] = (uint)real;
    out[3] = (uint)(wide >> 32);
}

KERNEL is_null(GLOBAL uint *out, GLOBAL const uint *pointer) { out[0] = pointer ? 1u : 2u; }

// Reverses each group's items, through the last `LANES` of `words` words of local memory.
#ifdef __OPENCL_VERSION__
KERNEL reverse(GLOBAL uint *items, local uint *scratch, uint words) {
#else
KERNEL reverse(GLOBAL uint *items, uint words) {
    extern __shared__ uint scratch[];
#endif
    scratch[words - LANES + LANE] = items[X];
    SYNC;
    items[X] = scratch[words - 1 - LANE];
}

KERNEL rotate_tile(GLOBAL uint *items) {
    SHARED uint tile[256];
    tile[LANE] = items[X];
    SYNC;
    items[X] = tile[(LANE + 1) % LANES];
}

// Adds the array at the table's second address to the one at its first.
KERNEL follow(GLOBAL const u64 *table) {
    ((GLOBAL uint *)table[0])[X] += ((GLOBAL const uint *)table[1])[X];
}

#ifdef __OPENCL_VERSION__
__attribute__((reqd_work_group_size(4, 2, 1)))
KERNEL group_width(GLOBAL uint *out) { out[Y * WIDTH + X] = LANES; }
#endif
