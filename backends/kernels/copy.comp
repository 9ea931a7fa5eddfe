// Copies runs of bytes between two storage buffers, at any offsets. It touches no other byte.
// A word here is 16 bytes.
// scripts/make-spirv compiles this to copy.spv, which the crate embeds.
#version 450
#extension GL_EXT_shader_8bit_storage : require

layout(local_size_x = 128) in;

struct Run {
    uint dst, src, len;
};

layout(binding = 0) writeonly buffer DstWords { uvec4 dst_words[]; };
layout(binding = 0) writeonly buffer DstBytes { uint8_t dst_bytes[]; };
layout(binding = 1) readonly buffer SrcWords { uvec4 src_words[]; };
layout(binding = 1) readonly buffer SrcBytes { uint8_t src_bytes[]; };
layout(binding = 2) readonly buffer Table { Run table[]; };
layout(push_constant) uniform Values {
    // The runs are rows that lie these steps apart. If `first.len` is 0, they come from `table`.
    Run first;
    uint dst_step, src_step;
    uint runs;
    // Each run has `1 << thread_bits` threads.
    uint thread_bits;
};

// The 16 bytes that start `shift` bytes into a word.
uvec4 load(uint word, uint shift) {
    uvec4 a = src_words[word];
    if (shift == 0) return a;
    uvec4 b = src_words[word + 1];
    uint lanes = shift / 4, bits = shift % 4 * 8;
    uvec4 by1 = uvec4(a.yzw, b.x), by2 = uvec4(a.zw, b.xy), by3 = uvec4(a.w, b.xyz);
    uvec4 low = lanes == 0 ? a : lanes == 1 ? by1 : lanes == 2 ? by2 : by3;
    uvec4 high = lanes == 0 ? by1 : lanes == 1 ? by2 : lanes == 2 ? by3 : b;
    return bits == 0 ? low : low >> bits | high << (32 - bits);
}

void main() {
    uint index = gl_GlobalInvocationID.x >> thread_bits;
    uint threads = 1u << thread_bits, thread = gl_GlobalInvocationID.x % threads;
    if (index >= runs) return;
    Run run = Run(first.dst + index * dst_step, first.src + index * src_step, first.len);
    if (run.len == 0) run = table[index];

    // A shifted load takes two words, and a margin at each end keeps them within the run.
    uint shift = (run.src - run.dst) % 16, margin = shift == 0 ? 0 : 16;
    uint head = min(run.len, -run.dst % 16 + margin);
    uint words = (run.len - min(run.len, head + margin)) / 16;

    for (uint byte = thread; byte < run.len - 16 * words; byte += threads) {
        uint at = byte < head ? byte : byte + 16 * words;
        dst_bytes[run.dst + at] = src_bytes[run.src + at];
    }
    uint to = (run.dst + head) / 16, from = (run.src + head) / 16;
    for (uint word = thread; word < words; word += threads) {
        dst_words[to + word] = load(from + word, shift);
    }
}
