// Copies 16-byte words between storage buffers. The source may start at any byte.
// scripts/make-spirv compiles this to copy.spv, which the crate embeds.
#version 450

// backends/vulkan/shader.rs counts on the product of these two.
const uint THREADS = 128, WORDS_PER_THREAD = 4;

layout(local_size_x = THREADS) in;
layout(binding = 0) restrict writeonly buffer Destination { uvec4 dst[]; };
layout(binding = 1) restrict readonly buffer Source { uvec4 src[]; };
layout(push_constant) uniform Values {
    uint words;
    // How many bytes of the source come before the first that is copied.
    uint skip;
};

uvec4 load(uint word) {
    uint first = word + skip / 16, lanes = skip % 16 / 4, bits = skip % 4 * 8;
    uvec4 a = src[first];
    if (skip % 16 == 0) return a;
    uvec4 b = src[first + 1];
    uvec4 by1 = uvec4(a.yzw, b.x), by2 = uvec4(a.zw, b.xy), by3 = uvec4(a.w, b.xyz);
    uvec4 low = lanes == 0 ? a : lanes == 1 ? by1 : lanes == 2 ? by2 : by3;
    uvec4 high = lanes == 0 ? by1 : lanes == 1 ? by2 : lanes == 2 ? by3 : b;
    return bits == 0 ? low : low >> bits | high << (32 - bits);
}

void main() {
    uint first = gl_WorkGroupID.x * THREADS * WORDS_PER_THREAD + gl_LocalInvocationID.x;
    for (uint turn = 0; turn < WORDS_PER_THREAD; turn++) {
        uint word = first + turn * THREADS;
        if (word < words) dst[word] = load(word);
    }
}
