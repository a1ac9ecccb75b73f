// Whether a model fits, and how a loaded one was fitted, in words.

import { h } from "../dom.js";
import { bytes, count, counted } from "../format.js";

const line = (tone, verdict, detail) => h("p.detail.fit", h(`b.${tone}`, verdict), ` ${detail}`);

export function fitLine(fit) {
  const { verdict, least_memory: least, useful_memory: useful, free_memory: free } = fit;
  const need = `It needs at least ${bytes(least)}, and ${bytes(free)} is free.`;
  if (verdict === "too_large") return line("bad", "Does not fit.", need);
  if (verdict === "no_room") {
    return line("bad", "No place for it.", "The server has max_loaded models, all pinned.");
  }
  if (verdict === "evicts") return line("fair", "Fits once another model unloads.", need);
  if (useful > free) return line("fair", "Fits with a short context.", need);
  if (fit.free_gpu_memory !== null && least > fit.free_gpu_memory) {
    const gpu = `The GPU has ${bytes(fit.free_gpu_memory)} free.`;
    return line("fair", "Fits partly on the CPU.", `${need} ${gpu}`);
  }
  return line("good", "Fits.", need);
}

export function placementLine({ devices, gpu_layers: layers, n_ctx, n_parallel, memory }) {
  const parts = [
    `On ${devices.join(", ")}`,
    layers && `${counted(layers, "layer")} on the GPU`,
    n_ctx && `${count(n_ctx)} tokens of context`,
    `${count(n_parallel)} at once`,
    memory && `up to ${bytes(memory)} of memory`,
  ];
  return h("p.detail.fit", parts.filter(Boolean).join(" · "));
}
