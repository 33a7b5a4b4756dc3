// A context's memory of its sequences. A sequence id out of range aborts in llama.cpp, so each is checked.
#include "shim.h"

#include "llama.h"

namespace {

constexpr llama_seq_id whole_context = -1;

llama_seq_id checked(const llama_context * context, llama_seq_id sequence) {
    shim::require(sequence >= 0 && uint32_t(sequence) < llama_n_seq_max(context), shim::invalid_argument,
                  "The context has no such sequence.");
    return sequence;
}

llama_state_seq_flags flags_for(bool partial) {
    return partial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : LLAMA_STATE_SEQ_FLAGS_NONE;
}

}  // namespace

// Returns 0 if this kind of memory cannot be cut at that position.
SHIM_API int64_t shim_memory_truncate(llama_context * context, llama_seq_id sequence, llama_pos position) {
    return shim::guarded([&]() -> int64_t {
        return llama_memory_seq_rm(llama_get_memory(context), checked(context, sequence), position, -1);
    });
}

SHIM_API int64_t shim_memory_share(llama_context * context, llama_seq_id source, llama_seq_id target, llama_pos end) {
    return shim::guarded([&] {
        llama_memory_seq_cp(llama_get_memory(context), checked(context, source), checked(context, target), 0, end);
    });
}

// One more than the sequence's lowest or highest position; 0 if it is empty.
SHIM_API int64_t shim_memory_edge(llama_context * context, llama_seq_id sequence, bool highest) {
    return shim::guarded([&]() -> int64_t {
        const auto edge = highest ? llama_memory_seq_pos_max : llama_memory_seq_pos_min;
        return edge(llama_get_memory(context), checked(context, sequence)) + 1;
    });
}

// With no buffer, returns the size needed.
SHIM_API int64_t shim_state_read(llama_context * context, llama_seq_id sequence, bool partial, uint8_t * out,
                                 int64_t size) {
    return shim::guarded([&]() -> int64_t {
        size_t written;
        if (sequence == whole_context) {
            written = out ? llama_state_get_data(context, out, size) : llama_state_get_size(context);
        } else if (out) {
            written = llama_state_seq_get_data_ext(context, out, size, checked(context, sequence), flags_for(partial));
        } else {
            written = llama_state_seq_get_size_ext(context, checked(context, sequence), flags_for(partial));
        }
        if (written == 0) {
            shim::Watch::fail();
        }
        return written;
    });
}

SHIM_API int64_t shim_state_write(llama_context * context, llama_seq_id sequence, bool partial, const uint8_t * data,
                                  int64_t size) {
    return shim::guarded([&] {
        const shim::ExpectedFailure when_full_or_in_the_other_layout;
        const size_t used =
            sequence == whole_context
                ? llama_state_set_data(context, data, size)
                : llama_state_seq_set_data_ext(context, data, size, checked(context, sequence), flags_for(partial));
        if (used == 0 || used != size_t(size)) {
            shim::Watch::fail();
        }
    });
}

// A decode that ran out of memory leaves cells that no sequence can remove, and a compute buffer that is not there.
SHIM_API int64_t shim_memory_recover(llama_context * context, bool embeddings) {
    return shim::guarded([&] {
        llama_memory_clear(llama_get_memory(context), true);
        // Each change of this setting makes the next decode reserve its buffers anew.
        llama_set_embeddings(context, !embeddings);
        llama_set_embeddings(context, embeddings);
    });
}
