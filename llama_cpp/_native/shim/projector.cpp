#include "devices.h"
#include "shim.h"
#include "stack.h"
#include "tokenizer.h"

#include "ggml-cpp.h"
#include "mtmd-helper.h"
#include "mtmd.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

using shim::require;

namespace {

// mtmd has no abort hook, but ggml's scheduler stops when its observer says so. Pause at each attention block.
bool keep_encoding(ggml_tensor * node, bool asking_whether_to_pause, void *) {
    if (asking_whether_to_pause) {
        return node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_SOFT_MAX;
    }
    return !shim::Watch::fired();
}

// mtmd aborts when the weights do not fit, so ask for as much memory first.
void check_room(size_t size, bool use_gpu) {
    ggml_backend_dev_t gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
    gpu = gpu ? gpu : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
    ggml_backend_buffer_type_t type = use_gpu && gpu ? ggml_backend_dev_buffer_type(gpu) : ggml_backend_cpu_buffer_type();
    std::vector<ggml_backend_buffer_ptr> buffers;
    while (size) {
        const size_t part = std::min(size, ggml_backend_buft_get_max_size(type));
        buffers.emplace_back(ggml_backend_buft_alloc_buffer(type, part));
        require(bool(buffers.back()), shim::out_of_memory, "There is not enough memory for its weights");
        size -= part;
    }
}

}  // namespace

SHIM_API int64_t shim_projector_load(mtmd_context ** out, const char * path, int64_t size, const llama_model * model,
                                     const mtmd_context_params * given, const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        mtmd_context_params params = *given;
        params.progress_callback = [](float, void *) { return !shim::Watch::fired(); };
        params.cb_eval = keep_encoding;
        check_room(size, params.use_gpu);
        shim::with_watched_devices([&] { *out = mtmd_init_from_file(path, model, params); });
        // mtmd only logs that it got no compute buffer, and would crash on the first picture.
        if (!*out || shim::logged_errors().find("failed to allocate") != std::string::npos) {
            shim::Watch::fail();
        }
    });
}

SHIM_API int64_t shim_bitmap_from_rgb(mtmd_bitmap ** out, uint32_t width, uint32_t height, const unsigned char * rgb) {
    return shim::guarded([&] { *out = mtmd_bitmap_init(width, height, rgb); });
}

SHIM_API int64_t shim_bitmap_from_samples(mtmd_bitmap ** out, const float * samples, int64_t count) {
    return shim::guarded([&] { *out = mtmd_bitmap_init_from_audio(count, samples); });
}

SHIM_API int64_t shim_bitmap_set_id(mtmd_bitmap * bitmap, const char * id) {
    return shim::guarded([&] { mtmd_bitmap_set_id(bitmap, id); });
}

SHIM_API int64_t shim_chunks_create(mtmd_input_chunks ** out, const mtmd_context * projector, const llama_model * model,
                                    const mtmd_input_part * const * given, int64_t n_given, bool add_special) {
    return shim::guarded([&] {
        // Deques, because mtmd takes pointers to their elements.
        std::deque<mtmd_input_text> texts;
        std::deque<mtmd_input_part> text_parts;
        std::vector<const mtmd_input_part *> parts;
        size_t stretch = 0;
        for (int64_t i = 0; i < n_given; i++) {
            if (const mtmd_bitmap * bitmap = given[i]->bitmap) {
                require(!mtmd_bitmap_is_audio(bitmap) || mtmd_bitmap_get_nx(bitmap) > 1, shim::failed,
                        "the sound is too short");
                parts.push_back(given[i]);
                continue;
            }
            const mtmd_input_text & whole = *given[i]->text;
            for (auto text : shim::split_at_special_tokens(model, {whole.text, whole.text_len}, whole.parse_special)) {
                stretch = std::max(stretch, shim::longest_stretch(text));
                texts.push_back({text.data(), text.size(), false, whole.parse_special});
                text_parts.push_back({&texts.back(), nullptr});
                parts.push_back(&text_parts.back());
            }
        }
        *out = mtmd_input_chunks_init();
        shim::with_stack_for(stretch, [&] {
            if (mtmd_tokenize_from_parts(projector, *out, parts.data(), parts.size(), add_special) != 0) {
                shim::Watch::fail();
            }
        });
    });
}

SHIM_API int64_t shim_chunk_encode(mtmd_context * projector, const mtmd_input_chunk * chunk, float * out,
                                   int64_t n_floats, const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        int32_t result = 0;
        shim::compute([&] { result = mtmd_encode_chunk(projector, chunk); });
        // A stopped encoder reports success over unfinished output.
        if (result != 0 || shim::Watch::fired()) {
            shim::Watch::fail();
        }
        std::memcpy(out, mtmd_get_output_embd(projector), n_floats * sizeof(float));
    });
}

SHIM_API int64_t shim_chunk_decode(mtmd_context * projector, llama_context * context, const mtmd_input_chunk * chunk,
                                   float * embeddings, llama_seq_id sequence, llama_pos position, int32_t slice,
                                   const int32_t * flag) {
    return shim::guarded([&] {
        // The slices of such a picture could not see each other.
        const size_t n_tokens = mtmd_input_chunk_get_n_tokens(chunk);
        if (mtmd_decode_use_non_causal(projector, chunk) && n_tokens > llama_n_ubatch(context)) {
            const std::string n = std::to_string(n_tokens);
            throw shim::Failure(shim::invalid_argument,
                                "This model reads a picture in one pass, and this one has " + n +
                                    " tokens. Load it with n_batch=" + n + " and n_ubatch=" + n + " or more.");
        }
        shim::Watch watch(flag);
        const shim::ExpectedFailure when_full;
        llama_pos end;
        int32_t result = 0;
        shim::compute(context, [&] {
            result = mtmd_helper_decode_image_chunk(projector, context, chunk, embeddings, position, sequence, slice,
                                                    &end, nullptr, nullptr);
        });
        require(result != 1, shim::no_room, "The context is full.");
        if (result != 0) {
            shim::Watch::fail();
        }
    });
}
