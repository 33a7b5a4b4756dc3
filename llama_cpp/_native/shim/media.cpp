// Sound files, through the decoder inside mtmd. The Python side is media.py.
#include "shim.h"

#include "mtmd-helper.h"

#include <memory>

// The length in seconds, from the header; negative if it is not WAV, MP3 or FLAC, or gives no length.
SHIM_API int64_t shim_audio_seconds(const unsigned char * data, size_t size, float * seconds) {
    return shim::guarded([&] {
        mtmd_helper_media_meta meta;
        const bool known = mtmd_helper_get_media_meta(data, size, mtmd_helper_init_opt_default(), &meta) == 0;
        *seconds = known && meta.type == MTMD_HELPER_MEDIA_TYPE_AUDIO ? meta.duration : -1.0f;
    });
}

// Returns mono float samples at the projector's rate as text. Only for data that shim_audio_seconds accepted.
SHIM_API int64_t shim_audio_decode(const mtmd_context * projector, const unsigned char * data, size_t size) {
    return shim::guarded([&] {
        const std::unique_ptr<mtmd_bitmap, void (*)(mtmd_bitmap *)> sound(
            mtmd_helper_bitmap_init_from_buf(projector, data, size, false, mtmd_helper_init_opt_default()).bitmap,
            mtmd_bitmap_free);
        shim::require(sound && mtmd_bitmap_is_audio(sound.get()), shim::invalid_argument, "the decoder rejects it");
        const char * samples = reinterpret_cast<const char *>(mtmd_bitmap_get_data(sound.get()));
        return shim::return_text(std::string(samples, mtmd_bitmap_get_n_bytes(sound.get())));
    });
}
