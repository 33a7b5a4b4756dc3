# Sourced after targets.sh by the scripts that build or run the Vulkan backend.

# Installs the shader compiler and the headers, and sets the array vulkan_options to CMake's options for them.
# glslc is a recent one, because ggml leaves out the shaders for matrix cores when glslc does not know them.
use_shader_tools() {
    local tools=$root/build/shader-tools headers=$root/build/vulkan-headers
    # With the headers in its environment, glslc would get an older spirv-tools, which refuses some of those shaders.
    conda_packages "$tools" shaderc=2026.3 spirv-tools=2026.3
    conda_packages "$headers" libvulkan-headers=1.4.341.0 libvulkan-loader spirv-headers=1.4.350.0
    vulkan_options=(
        GGML_VULKAN=ON
        "Vulkan_GLSLC_EXECUTABLE=$tools/bin/glslc"
        "Vulkan_INCLUDE_DIR=$headers/include"
        "Vulkan_LIBRARY=$headers/lib/libvulkan.so"
        "SPIRV-Headers_DIR=$headers/share/cmake/SPIRV-Headers"
    )
}

# Makes Mesa's software driver the only Vulkan device. ggml takes a device that runs on the CPU only if it is named.
use_lavapipe() {
    local driver=$root/build/lavapipe
    debian_packages libvulkan1
    conda_packages "$driver" mesa-lavapipe=26.2.3
    export VK_DRIVER_FILES=$driver/share/vulkan/icd.d/lvp_icd.$(uname -m).json GGML_VK_VISIBLE_DEVICES=0
    export MESA_SHADER_CACHE_DIR=$root/build/lavapipe-cache
    # With its emulated matrix cores, ggml computes wrong logits.
    export GGML_VK_DISABLE_COOPMAT=1 GGML_VK_DISABLE_COOPMAT2=1
}
