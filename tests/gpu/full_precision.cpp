// Loaded before ggml's CUDA backend, this takes the place of its function. It keeps small batches from the kernel that
// rounds 32-bit numbers to TF32, for which ggml has no switch.
#include "ggml.h"

bool ggml_cuda_should_use_mmf(ggml_type, int, int, const int64_t *, const size_t *, int, bool) {
    return false;
}
